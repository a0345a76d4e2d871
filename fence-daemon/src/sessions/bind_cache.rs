//! The policies that were bound last, for sessions that follow each other in one folder.

use anyhow::Result;
use fence_policy::{Bound, Context, Policy, Symlinks};
use parking_lot::Mutex;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

const MAX_RECENT: usize = 4;
/// A larger policy is not worth its memory.
const MAX_LOOKS: usize = 4096;

/// A path, and the text of the link there.
type Look = (Vec<u8>, Option<Vec<u8>>);

#[derive(Default)]
pub struct BindCache(Mutex<VecDeque<Arc<Binding>>>);

/// A result with all that it was made from.
struct Binding {
    policy: Policy,
    context: Context,
    looks: Vec<Look>,
    bound: Bound,
}

struct Noted<'a, L>(&'a L, RefCell<Vec<Look>>);

impl<L: Symlinks> Symlinks for Noted<'_, L> {
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        let text = self.0.read_link(path);
        self.1.borrow_mut().push((path.to_vec(), text.clone()));
        text
    }
}

impl BindCache {
    /// As [`Policy::bind`]. Every link is still read, in the same order.
    pub fn bind(&self, policy: &Policy, context: &Context, links: &impl Symlinks) -> Result<Bound> {
        let is_alike = |it: &Arc<Binding>| it.context == *context && it.policy == *policy;
        let known = self.0.lock().iter().find(|it| is_alike(it)).cloned();
        let is_current = |(path, text): &Look| links.read_link(path) == *text;
        if let Some(known) = known.filter(|it| it.looks.iter().all(is_current)) {
            return Ok(known.bound.clone());
        }
        let noted = Noted(links, RefCell::default());
        let (bound, looks) = (policy.bind(context, &noted)?, noted.1.into_inner());
        let mut recent = self.0.lock();
        recent.retain(|it| !is_alike(it));
        if looks.len() <= MAX_LOOKS {
            let (policy, context) = (policy.clone(), context.clone());
            recent.truncate(MAX_RECENT - 1);
            recent.push_front(Arc::new(Binding { policy, context, looks, bound: bound.clone() }));
        }
        Ok(bound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct OneLink(&'static str, &'static str);

    impl Symlinks for OneLink {
        fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
            (path == self.0.as_bytes()).then(|| self.1.into())
        }
    }

    #[test]
    fn it_gives_what_binding_anew_would_after_any_change() {
        let (cache, mut results) = (BindCache::default(), Vec::new());
        for (name, home, link) in [
            ("default", "/a", OneLink("", "")),
            ("default", "/a", OneLink("", "")),
            ("default", "/a", OneLink("/a/.aws", "/one")),
            ("default", "/a", OneLink("/a/.aws", "/two")),
            ("default", "/b", OneLink("/a/.aws", "/two")),
            ("strict", "/b", OneLink("/a/.aws", "/two")),
            ("default", "/a", OneLink("", "")),
        ] {
            let policy = fence_policy::shipped(name).unwrap();
            let context = Context { workdir: "/w".into(), home: home.into(), ..Context::default() };
            let bound = cache.bind(&policy, &context, &link).unwrap();
            assert!(bound == policy.bind(&context, &link).unwrap());
            results.extend((!results.contains(&bound)).then_some(bound));
        }
        assert_eq!((results.len(), cache.0.lock().len()), (5, 3));
    }
}
