//! The released public Rust paths. This does not compile if one of them goes.

#![allow(dead_code, unused_imports, unused_variables, irrefutable_let_patterns)]

use fence_common::automaton::Cells;
use fence_common::command::{ArgumentScan, TermScan};
use fence_common::offsets::Offsets;
use fence_daemon::client::{Client, Filter};
use fence_daemon::config::{Config, NatsConfig};
use fence_daemon::formats::sarif::Sarif;
use fence_daemon::metrics::Metrics;
use fence_daemon::pipeline::Owner;
use fence_daemon::policy::{Links, NoLinks, Policy, Sources};
use fence_daemon::service::Sessions;
use fence_daemon::sessions::Cgroup;
use fence_daemon::store::Store;
use fence_daemon::supervisor::protocol::Channel;

macro_rules! released {
    (mod $first:ident $(:: $rest:ident)* { $($item:ident)+ } $(type $type:ident {
        $(fields [$($field:tt)+])?
        $(variants [$($variant:ident $(($($member:ident)+))?)+])?
        $(methods [$($method:ident)+])?
    })*) => {
        const _: () = {
            use $first $(:: $rest)*::{$($item),+};
            $(const _: () = {
                fn members(value: &$type) {
                    $($(let _ = &value.$field;)+)?
                    $($(if let $type::$variant { $($($member: _,)+)? .. } = value {})+)?
                    $($(let _ = $type::$method;)+)?
                }
            };)*
        };
    };
}

include!("554ca85/rust_paths.rs");

/// A generic method or a trait's can only be named with its types, so these are listed by hand.
fn generic_methods(client: &Client, channel: &mut Channel, store: &Store, metrics: &Metrics) {
    let _ = (Client::get::<()>, Client::delete::<()>, Store::get::<i64>, Channel::receive::<()>);
    let _ = (client.post::<()>("", &()), client.patch::<()>("", &()), channel.send(&(), &[]));
    let _ = (client.page("", 0), client.each_event(&String::new(), |_| Ok(())));
    let _ = client.follow(Filter::from(""), 0, |_| std::ops::ControlFlow::Break(()));
    let _ = (Config::load(""), NatsConfig::new(""), Cgroup("".into()).child(""), store.set("", 0));
    let _ = (
        |it: &mut Sarif, found| it.add(&mut Vec::new(), found),
        |it: Sarif| it.finish(&mut Vec::new()),
    );
    let _ = |it: &Policy, context| it.bind(context, &NoLinks);
    let _ =
        (ArgumentScan::feed::<[u32]>, ArgumentScan::collect::<[u32]>, TermScan::advance::<[u32]>);
    let _ = |it: Offsets| it.with_portable(|_, _| Ok::<_, ()>(0));
    metrics.expect_rules("", [].into_iter());
}

fn trait_methods<T: Cells + Links + Owner + Sessions + Sources>(sources: &mut T) {
    let _ = (T::cell, T::read_link, T::adopt, T::must_end, T::open);
    let _ = (T::create, T::live, T::act, T::relabel, T::exec, T::sync, T::folder);
    let _ = (T::holds_process, T::trouble, |source| Policy::load(source, sources));
}
