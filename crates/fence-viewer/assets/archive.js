// Reads the events packed into a report, one chunk at a time. `archive.rs` describes the format.

/**
 * @param {string | ArchiveRow[]} chunk
 * @returns {Promise<ArchiveRow[]>}
 */
async function unpack(chunk) {
  if (typeof chunk !== "string") return chunk;
  const bytes = Uint8Array.from(atob(chunk), (byte) => byte.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** @param {ArchiveRow[]} rows */
function eventsOf(rows) {
  let last = /** @type {FenceEvent} */ ({ seq: 0, time: 0, target: "" });
  return rows.map(([step, wait, shared, tail, changed]) => {
    last = { ...last, seq: last.seq + step, time: Number(last.time) + wait, target: last.target.slice(0, shared) + tail };
    for (const [name, value] of Object.entries(changed ?? {})) Reflect.set(last, name, value ?? undefined);
    return last;
  });
}

/**
 * Merges the tiers back into one order.
 * @param {ArchiveTier[]} tiers
 * @returns {Cursor}
 */
export function archiveCursor(tiers) {
  const readers = tiers.map(({ chunks }) => ({ chunks: [...chunks], events: /** @type {FenceEvent[]} */ ([]) }));
  return async () => {
    for (const reader of readers) {
      const chunk = !reader.events.length && reader.chunks.shift();
      if (chunk) reader.events = eventsOf(await unpack(chunk));
    }
    // No tier has an unread chunk with an event before this one.
    const horizon = Math.min(...readers.map(({ events }) => events.at(-1)?.seq ?? Infinity));
    const ready = readers.flatMap(({ events }) => events.splice(0, events.findLastIndex(({ seq }) => seq <= horizon) + 1));
    return ready.length ? ready.sort((a, b) => a.seq - b.seq) : null;
  };
}
