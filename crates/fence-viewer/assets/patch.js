// Changes what is on the page into what was just drawn, and keeps every element that both have. So a
// click, a selection, the focus and a scrolled box all outlast a redraw.

/** What an element does, which passes to the element that is kept. @type {WeakMap<Node, () => Node | void>} */
export const behaviours = new WeakMap();

/**
 * Nodes of the same name are paired in order.
 * @param {Node} node
 * @returns {string}
 */
function nameOf(node) {
  if (!(node instanceof Element)) return node.nodeName;
  return `${node.tagName} ${keyOf(node) ?? node.classList[0] ?? ""}`;
}

/**
 * A row or a fold goes by what it starts with.
 * @param {Element | null} element
 * @returns {string | null}
 */
function keyOf(element) {
  const inherits = element?.matches("li, details");
  return element?.getAttribute("data-key") ?? (inherits ? keyOf(element?.firstElementChild ?? null) : null);
}

/**
 * @param {Element} parent
 * @param {Node[]} wanted
 */
export function patchChildren(parent, wanted) {
  const present = Map.groupBy([...parent.childNodes], nameOf);
  const nodes = wanted.map((node) => {
    const kept = present.get(nameOf(node))?.shift();
    if (kept) patchNode(kept, node);
    return kept ?? node;
  });
  // In this order, so that no kept node has to move for one that goes.
  for (const unwanted of [...present.values()].flat()) unwanted.remove();
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

/**
 * @param {Node} kept
 * @param {Node} drawn
 */
function patchNode(kept, drawn) {
  if (!(kept instanceof HTMLElement && drawn instanceof HTMLElement)) {
    if (kept.nodeValue !== drawn.nodeValue) kept.nodeValue = drawn.nodeValue;
    return;
  }
  for (const name of new Set([...kept.getAttributeNames(), ...drawn.getAttributeNames()])) {
    const value = drawn.getAttribute(name);
    if (name === "open" || value === kept.getAttribute(name)) continue;
    // The content security policy forbids the attribute, and not the property.
    if (name === "style") kept.style.cssText = drawn.style.cssText;
    else if (value === null) kept.removeAttribute(name);
    else kept.setAttribute(name, value);
  }
  const behaviour = behaviours.get(drawn);
  if (behaviour) behaviours.set(kept, behaviour);
  const lacksBody = kept instanceof HTMLDetailsElement && kept.open && drawn.children.length === 1;
  const body = lacksBody && behaviour?.();
  patchChildren(kept, [...drawn.childNodes, ...(body ? [body] : [])]);
}

/** The changes that wait for a mouse button to be let go. @type {Map<Element, () => void> | null} */
let deferred = null;

/**
 * Nothing may move between a press and its click.
 * @param {Element} part
 * @param {() => void} change
 */
export function whenStill(part, change) {
  if (deferred) deferred.set(part, change);
  else change();
}

export function watchPresses() {
  let timer = 0;
  const flush = () => {
    const changes = deferred;
    deferred = null;
    changes?.forEach((change) => change());
  };
  const flushIn = (/** @type {number} */ span) => {
    clearTimeout(timer);
    timer = setTimeout(flush, span);
  };
  // A menu or a drag can swallow the release.
  const LONGEST_PRESS_MS = 5000;
  addEventListener("pointerdown", () => ((deferred ??= new Map()), flushIn(LONGEST_PRESS_MS)), true);
  for (const release of ["pointerup", "pointercancel"]) addEventListener(release, () => flushIn(0), true);
}
