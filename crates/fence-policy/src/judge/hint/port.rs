//! Which port a program is about to use, by its command line. Its lookup does not say.

const SCHEMES: [(&str, u16); 12] = [
    ("https", 443),
    ("wss", 443),
    ("http", 80),
    ("ws", 80),
    ("ssh", 22),
    ("git", 9418),
    ("ftp", 21),
    ("postgres", 5432),
    ("postgresql", 5432),
    ("mysql", 3306),
    ("redis", 6379),
    ("mongodb", 27017),
];
const PROGRAMS: [(&str, u16); 6] =
    [("ssh", 22), ("scp", 22), ("sftp", 22), ("psql", 5432), ("mysql", 3306), ("redis-cli", 6379)];
/// These take a bare host for `http://`.
const BROWSING: [&str; 2] = ["curl", "wget"];

/// `line` has a zero byte after each argument.
pub fn port_in(line: &[u8], host: &str) -> Option<u16> {
    let line = String::from_utf8_lossy(line).to_ascii_lowercase();
    let is_in_name = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
    let places = line.match_indices(host).map(|(at, _)| (&line[..at], &line[at + host.len()..]));
    let mut places = places
        .filter(|(before, after)| !before.ends_with(is_in_name) && !after.starts_with(is_in_name));
    let (before, after) = places.next()?;
    let words: Vec<_> = line.split('\0').collect();
    let program = words[0].rsplit('/').next()?;
    let find = |list: &[(&str, u16)], name| list.iter().find(|it| it.0 == name).map(|it| it.1);
    let scheme = || {
        let (scheme, user) = before.rsplit_once("://")?;
        (user.is_empty() || (user.ends_with('@') && !user.contains(['/', ' ', '\0'])))
            .then_some(())?;
        find(&SCHEMES, scheme.rsplit(|it: char| !it.is_ascii_alphabetic()).next()?)
    };
    let option = || {
        words.windows(2).find(|it| matches!(it[0], "-p" | "--port")).and_then(|it| number(it[1]))
    };
    // As in `nc HOST 80`, `("HOST", 80)` and bash's `/dev/tcp/HOST/80`.
    let next = || {
        let parting = if before.ends_with("/dev/tcp/") { "/" } else { "\0 ,'\"" };
        let rest = after.trim_start_matches(|it| parting.contains(it));
        number(rest).filter(|_| rest.len() < after.len())
    };
    let given =
        after.strip_prefix(':').and_then(number).or_else(scheme).or_else(option).or_else(next);
    given.or_else(|| find(&PROGRAMS, program)).or(BROWSING.contains(&program).then_some(80))
}

fn number(text: &str) -> Option<u16> {
    let digits = text.split(|it: char| !it.is_ascii_alphanumeric()).next()?;
    digits.parse().ok().filter(|&port| port != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_comes_from_the_words_around_the_host() {
        for (line, port) in [
            ("curl -s a.test:8081/x", Some(8081)),
            ("curl http://A.test/443", Some(80)),
            ("curl a.test", Some(80)),
            ("curl https://aa.test:1 https://me:pw@a.test/ 7", Some(443)),
            ("/usr/bin/ssh git@a.test git-upload-pack", Some(22)),
            ("ssh -p 2222 a.test", Some(2222)),
            ("nc a.test 25", Some(25)),
            ("python3 -c connect(('a.test',6000))", Some(6000)),
            ("bash -c :</dev/tcp/a.test/81", Some(81)),
            ("getent hosts a.test", None),
            ("curl a.test.other:1", None),
            ("node agent.js", None),
        ] {
            assert_eq!(port_in(line.replace(' ', "\0").as_bytes(), "a.test"), port, "{line}");
        }
    }
}
