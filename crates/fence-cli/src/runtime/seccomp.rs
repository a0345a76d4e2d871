//! Adding fence's refusals to a container's own seccomp profile.
//!
//! A runtime installs one filter, in which no rule overrides another. So each rule that lets a call
//! through is cut down to the arguments that fence lets through too.

use super::cube::{Cube, complement, intersection};
use anyhow::{Result, bail};
use fence_common::calls::{self, AF_PACKET};
use fence_model::Mode;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

const ALLOW: &str = "SCMP_ACT_ALLOW";
const ERRNO: &str = "SCMP_ACT_ERRNO";
/// After these, the call may go ahead.
const PASSING: [&str; 4] = [ALLOW, "SCMP_ACT_LOG", "SCMP_ACT_TRACE", "SCMP_ACT_NOTIFY"];
const MASKED_EQ: &str = "SCMP_CMP_MASKED_EQ";
/// A call of an ABI that is not listed would be killed with no record.
#[cfg(target_arch = "x86_64")]
const ABIS: &[&str] = &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"];
#[cfg(target_arch = "aarch64")]
const ABIS: &[&str] = &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    default_action: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    default_errno_ret: Option<i32>,
    syscalls: Option<Vec<Rule>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    names: Vec<String>,
    action: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    errno_ret: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<Vec<Condition>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    index: usize,
    value: u64,
    #[serde(default)]
    value_two: u64,
    op: String,
}

/// What fence's filter does with one syscall.
struct Limit {
    name: String,
    passed: Vec<Cube>,
    refused: Vec<Cube>,
    errno: i32,
}

impl Limit {
    fn refusing(name: &str, refused: Vec<Cube>, errno: i32) -> Self {
        Self { name: name.into(), passed: complement(&refused), refused, errno }
    }
}

/// The same as the filter of a session that fence starts.
fn limits(refused: &[String], mode: Mode) -> Vec<Limit> {
    let always = |name, errno| Limit::refusing(name, vec![Cube::ALL], errno);
    let flags = (0..u32::BITS).map(|bit| calls::NEW_NAMESPACES & 1 << bit).filter(|&it| it != 0);
    let requests = calls::TYPING_IOCTLS.into_iter().chain(calls::SNAPSHOT_IOCTLS);
    let routing =
        calls::ROUTING_OPTIONS.map(|(level, name)| Cube::ALL.with(1, level).with(2, name));
    let mut families = calls::WATCHED_FAMILIES.map(|family| Cube::ALL.with(0, family)).to_vec();
    if mode == Mode::Audit {
        families.push(Cube::ALL.with(0, AF_PACKET));
    } else {
        // A container may have the capability for packet sockets, of which this is the old spelling.
        let packets = Cube::ALL.with(0, libc::AF_INET as u32).with_bits(1, 0xf, calls::SOCK_PACKET);
        families = families.into_iter().flat_map(|family| family.without(packets)).collect();
    }
    let by_family = |name: &str| Limit {
        name: name.into(),
        refused: complement(&families),
        passed: families.clone(),
        errno: libc::EPERM,
    };
    let mut limits: Vec<_> = refused.iter().map(|name| always(name, libc::EPERM)).collect();
    limits.extend(fence_sandbox::OPAQUE_CALLS.map(|call| always(call.name(), libc::ENOSYS)));
    limits.extend([
        Limit::refusing(
            "clone",
            flags.map(|it| Cube::ALL.with_bits(0, it, it)).collect(),
            libc::EPERM,
        ),
        Limit::refusing("ioctl", requests.map(|it| Cube::ALL.with(1, it)).collect(), libc::EPERM),
        Limit::refusing("setsockopt", routing.into(), libc::EPERM),
        by_family("socket"),
        by_family("socketpair"),
    ]);
    limits
}

pub fn restrict(profile: Option<Profile>, refused: &[String], mode: Mode) -> Result<Profile> {
    let mut profile = profile.unwrap_or_else(|| Profile {
        default_action: ALLOW.into(),
        default_errno_ret: None,
        syscalls: None,
        rest: [("architectures".into(), json!(ABIS))].into_iter().collect(),
    });
    let mut rules = profile.syscalls.take().unwrap_or_default();
    let by_default =
        (profile.default_action == ERRNO).then(|| profile.default_errno_ret.unwrap_or(libc::EPERM));
    for limit in limits(refused, mode) {
        let mut narrowed = Vec::new();
        for rule in rules.iter_mut().filter(|rule| PASSING.contains(&&*rule.action)) {
            if rule.names.extract_if(.., |name| *name == limit.name).count() > 0
                && rule.action != profile.default_action
            {
                narrowed.extend(narrow(rule, &limit)?);
            }
        }
        // libseccomp takes no two rules for the same arguments.
        let named: Vec<_> = rules.iter().filter(|rule| rule.names.contains(&limit.name)).collect();
        let is_refused = |cube: &&Cube| {
            named.iter().any(|rule| {
                rule.conditions().is_empty() || rule.conditions() == conditions_for(cube)
            })
        };
        let refused = limit
            .refused
            .iter()
            .filter(|cube| by_default != Some(limit.errno) && !is_refused(cube));
        narrowed.extend(refused.map(|cube| Rule {
            names: vec![limit.name.clone()],
            action: ERRNO.into(),
            errno_ret: Some(limit.errno),
            args: Some(conditions_for(cube)),
        }));
        rules.extend(narrowed);
    }
    rules.retain(|rule| !rule.names.is_empty());
    Ok(Profile { syscalls: Some(rules), ..profile })
}

impl Rule {
    fn conditions(&self) -> &[Condition] {
        self.args.as_deref().unwrap_or_default()
    }
}

fn narrow(rule: &Rule, limit: &Limit) -> Result<Vec<Rule>> {
    let all = rule.conditions();
    // With two conditions on one argument, the runtimes take each condition as a rule of its own.
    let has_twins = (1..all.len()).any(|at| all[..at].iter().any(|it| it.index == all[at].index));
    let alternatives = if has_twins { all.chunks(1).collect() } else { vec![all] };
    let is_limited =
        |index: usize| limit.passed.iter().any(|it| it.0.get(index).is_some_and(|it| it.0 != 0));
    let mut narrowed = Vec::new();
    for conditions in alternatives {
        let (shared, own): (Vec<_>, Vec<_>) =
            conditions.iter().cloned().partition(|it| is_limited(it.index));
        let cut =
            |cubes: Vec<_>, condition| anyhow::Ok(intersection(&cubes, &cubes_for(condition)?));
        narrowed.extend(shared.iter().try_fold(limit.passed.clone(), cut)?.iter().map(|cube| {
            Rule {
                names: vec![limit.name.clone()],
                args: Some([conditions_for(cube), own.clone()].concat()),
                ..rule.clone()
            }
        }));
    }
    Ok(narrowed)
}

fn cubes_for(condition: &Condition) -> Result<Vec<Cube>> {
    let &Condition { index, value, value_two, ref op } = condition;
    let (range, next) = (|first, end| Cube::range(index, first, end), value.saturating_add(1));
    Ok(match &**op {
        "SCMP_CMP_EQ" => range(value, next),
        "SCMP_CMP_NE" => [range(0, value), range(next, u64::MAX)].concat(),
        "SCMP_CMP_LT" => range(0, value),
        "SCMP_CMP_LE" => range(0, next),
        "SCMP_CMP_GT" => range(next, u64::MAX),
        "SCMP_CMP_GE" => range(value, u64::MAX),
        MASKED_EQ if value & value_two > u32::MAX.into() => Vec::new(),
        MASKED_EQ => vec![Cube::ALL.with_bits(index, value as u32, value_two as u32)],
        _ => bail!("the container's seccomp profile has the unknown comparison `{op}`"),
    })
}

fn conditions_for(cube: &Cube) -> Vec<Condition> {
    let tested = cube.0.into_iter().enumerate().filter(|(_, (mask, _))| *mask != 0);
    let condition = |(index, (mask, value)): (usize, (u32, u32))| Condition {
        index,
        value: mask.into(),
        value_two: value.into(),
        op: MASKED_EQ.into(),
    };
    tested.map(condition).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    const NAMES: [&str; 7] = ["socket", "ioctl", "clone", "setsockopt", "mount", "clone3", "read"];
    const VALUES: [u64; 13] = [0, 1, 2, 4, 5, 10, 16, 17, 40, 41, 0x5412, 0x5413, 0x1000_0011];
    const OPS: [&str; 7] = ["EQ", "NE", "LT", "LE", "GT", "GE", "MASKED_EQ"];

    /// `None` if its rules disagree.
    fn passes(profile: &Profile, name: &str, arguments: [u64; 3]) -> Option<bool> {
        let holds = |it: &Condition| match (&it.op["SCMP_CMP_".len()..], arguments[it.index]) {
            ("EQ", given) => given == it.value,
            ("NE", given) => given != it.value,
            ("LT", given) => given < it.value,
            ("LE", given) => given <= it.value,
            ("GT", given) => given > it.value,
            ("GE", given) => given >= it.value,
            (_, given) => given & it.value == it.value_two & it.value,
        };
        let applies = |rule: &&Rule| {
            rule.names.iter().any(|it| it == name) && rule.conditions().iter().all(holds)
        };
        let mut verdicts =
            profile.syscalls.iter().flatten().filter(applies).map(|it| it.action == ALLOW);
        let first = verdicts.next().unwrap_or(profile.default_action == ALLOW);
        verdicts.all(|it| it == first).then_some(first)
    }

    fn fence_passes(name: &str, [first, second, third]: [u64; 3]) -> bool {
        match name {
            "socket" => [1, 2, 10, 16].contains(&first) && (first, second) != (2, 10),
            "ioctl" => second != 0x5412,
            "clone" => first != 0x1000_0011,
            "setsockopt" => ![(0, 4), (41, 5)].contains(&(second, third)),
            _ => name == "read",
        }
    }

    fn condition(index: usize) -> impl Strategy<Value = Option<Condition>> {
        let parts = (select(&OPS[..]), select(&VALUES[..]), select(&VALUES[..]));
        proptest::option::weighted(
            0.3,
            parts.prop_map(move |(op, value, value_two)| Condition {
                index,
                value,
                value_two,
                op: format!("SCMP_CMP_{op}"),
            }),
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 96, ..ProptestConfig::default() })]

        #[test]
        fn a_call_passes_just_if_both_filters_pass_it(
            allows_by_default: bool,
            rules in proptest::collection::vec((select(&NAMES[..]), [condition(0), condition(1), condition(2)]), 0..8),
            calls in proptest::collection::vec((select(&NAMES[..]), proptest::array::uniform3(select(&VALUES[..]))), 200),
        ) {
            let (usual, other) = if allows_by_default { (ALLOW, ERRNO) } else { (ERRNO, ALLOW) };
            let rules = rules.into_iter().map(|(name, args)| {
                json!({"names": [name], "action": other, "args": args.into_iter().flatten().collect::<Vec<_>>()})
            });
            let own = json!({"defaultAction": usual, "defaultErrnoRet": 38, "syscalls": rules.collect::<Vec<_>>()});
            let own: Profile = serde_json::from_value(own).unwrap();
            let once = restrict(Some(own.clone()), &["mount".into()], Mode::Enforce).unwrap();
            let twice = restrict(Some(once.clone()), &["mount".into()], Mode::Enforce).unwrap();
            prop_assert!(twice.syscalls.as_ref().unwrap().len() == once.syscalls.as_ref().unwrap().len());
            for (name, arguments) in calls {
                let expected = passes(&own, name, arguments).map(|own| own && fence_passes(name, arguments));
                prop_assert_eq!(passes(&once, name, arguments), expected, "{} {:?}", name, arguments);
            }
        }
    }
}
