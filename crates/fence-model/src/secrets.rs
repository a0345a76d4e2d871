//! Telling what looks like a secret, so that it is neither passed to an agent nor stored.

mod harmless;
mod settings;

pub use settings::redact_settings;

use harmless::{Quoting, is_reference, is_setting, spelled_out};
use regex::{Captures, Regex};
use std::borrow::Cow;
use std::sync::LazyLock;

const MASK: &str = "***";

/// Words that make a name secret wherever they stand in it, and those that must stand alone.
const SECRET_PARTS: [&str; 7] =
    ["SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "APIKEY", "CREDENTIAL", "AUTHORIZATION"];
const SECRET_WORDS: [&str; 9] =
    ["KEY", "PASS", "PWD", "AUTH", "PAT", "COOKIE", "DSN", "SIG", "SIGNATURE"];
/// A name that ends so tells where a secret is, or something about it.
const HARMLESS_ENDINGS: [&str; 8] =
    ["SOCK", "FILE", "PATH", "DIR", "HELPER", "TYPE", "MODE", "STDIN"];

const SHELLS: [&str; 8] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "ksh93", "mksh"];

/// Tokens that their issuers made easy to recognise.
const TOKENS: &str = concat!(
    r"\b(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|[sr]k_(?:live|test)_|pypi-|AIza)[\w-]{16,}",
    r"|\b(?:npm|hf)_[0-9A-Za-z]{16}[\w-]*",
    r"|\bA[KS]IA[0-9A-Z]{16}\b",
    r"|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+",
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=:,-]*",
);
/// Each has one group, which is the secret.
const PLACES: [&str; 5] = [
    r#"://[^\s/:@'"]*:([^\s/'"]+)@"#,
    r"https?://([\w.~%-]{16,})@",
    r#"(?i:\b(?:authorization|cookie|[\w-]*(?:token|api-?key|secret))["']?:\s*["']?(?:(?:bearer|basic|token)\s+)?)([^\s'"]+)"#,
    r#"(?i:"[\w-]*password"\s*:\s*")([^"]+)"#,
    r#"(?:^|\s)(?:-u|--user|--proxy-user)[ =]["']?(?:[^\s:'"+][^\s:'"]*)?[^\s:'"0-9+][^\s:'"]*:([^\s'"]+)"#,
];
const VALUE: &str = r#"\$?'[^']*'|"[^"]*"|[^\s&;'"]+"#;

struct Patterns {
    tokens: Regex,
    places: Regex,
    /// `NAME=`, or `--NAME` and a space.
    names: Regex,
    value: Regex,
}

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    // Word boundaries and classes are ASCII, which keeps the automata small and quick.
    let build = |pattern: &str| {
        let pattern = pattern.replace(r"\b", r"(?-u:\b)").replace(r"\w", "0-9A-Za-z_");
        let pattern = pattern.replace(r"\s", "[[:space:]]");
        Regex::new(&pattern).expect("the tests build every pattern")
    };
    Patterns {
        tokens: build(TOKENS),
        places: build(&PLACES.join("|")),
        names: build(r"([\w-]+)=|--([\w-]+) +"),
        value: build(&format!("^(?:{VALUE})")),
    }
});

/// Builds the patterns now, so that the first event does not wait for that.
pub fn prepare() {
    LazyLock::force(&PATTERNS);
    harmless::prepare();
}

/// Whether a variable, option or parameter of this name is likely to hold a secret.
pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let words = || name.split(|c: char| !c.is_ascii_alphanumeric());
    let is_harmless = name == "PWD"
        || name.starts_with("GIT_CONFIG_KEY_")
        || name.starts_with("--NO-")
        || words().next_back().is_some_and(|last| HARMLESS_ENDINGS.contains(&last));
    let is_secret = |word: &str| {
        SECRET_WORDS.contains(&word)
            || word.ends_with("TOKEN")
            || SECRET_PARTS.iter().any(|part| word.contains(part))
    };
    !is_harmless && words().any(is_secret)
}

pub fn is_secret_variable(name: &str, value: &str) -> bool {
    is_secret_name(name) || PATTERNS.tokens.is_match(value) || PATTERNS.places.is_match(value)
}

/// A command line, or one argument, with its secrets masked.
pub fn mask(text: &str) -> Cow<'_, str> {
    mask_within(text, Quoting::None)
}

/// `quoting` is how a shell would read the start of the text.
fn mask_within(text: &str, quoting: Quoting) -> Cow<'_, str> {
    let patterns = &*PATTERNS;
    let group = |found: Captures| found.iter().skip(1).flatten().next().map(|group| group.range());
    let mut values: Vec<_> = patterns.places.captures_iter(text).filter_map(group).collect();
    for found in patterns.names.find_iter(text) {
        let (name, rest) = (found.as_str().trim_end_matches(['=', ' ']), &text[found.end()..]);
        if is_secret_name(name)
            && (found.as_str().ends_with('=') || !rest.starts_with('-'))
            && let Some(value) = patterns.value.find(rest)
            && !is_setting(name, value.as_str())
        {
            values.push(found.end()..found.end() + value.end());
        }
    }
    values.sort_by_key(|value| value.start);
    let (mut quoting, mut read) = (quoting, 0);
    values.retain_mut(|value| {
        quoting = quoting.after(&text[std::mem::replace(&mut read, value.start)..value.start]);
        let rest = &text[value.start..];
        if quoting.ends_word(rest) {
            return false;
        }
        let spelled = spelled_out(rest, value.len());
        value.end = spelled.map_or(value.end, |length| value.start + length);
        spelled.is_some() || !is_reference(&text[value.clone()], quoting)
    });
    let mut secrets = values;
    secrets.extend(patterns.tokens.find_iter(text).map(|token| token.range()));
    if secrets.is_empty() {
        return text.into();
    }
    secrets.sort_by_key(|secret| secret.start);
    let (mut masked, mut done) = (String::new(), 0);
    for secret in secrets {
        if secret.start > done || masked.is_empty() {
            masked.extend([&text[done..secret.start], MASK]);
        }
        done = done.max(secret.end);
    }
    (masked + &text[done..]).into()
}

/// Masks each argument, and those that an option before them marks as secret.
pub fn mask_arguments(argv: &mut [String]) {
    let program = argv.first().and_then(|name| name.rsplit('/').next()).unwrap_or_default();
    let takes_p = ["mysql", "mysqldump", "mariadb", "sshpass"].contains(&program);
    let is_login = argv.get(1).is_some_and(|verb| verb == "login") || program == "sshpass";
    let is_shell = |word: &str| word.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name));
    let starts_with_shell = is_shell(program);
    let (mut previous, mut follows_shell) = (String::new(), false);
    for argument in argv {
        let is_value = !argument.starts_with('-');
        // A shell has expanded every argument but a command that is meant for another shell.
        let is_script = previous.starts_with('-') && previous.ends_with('c');
        let is_literal = |value: &str| {
            !value.is_empty() && !is_reference(value, Quoting::Expanded)
                || spelled_out(value, value.len()).is_some()
        };
        let hides = |name: &str, value: &str| {
            name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
                && is_secret_name(name)
                && is_literal(value)
                && !is_setting(name, value)
        };
        let is_named = previous.starts_with("--") && hides(&previous, argument);
        let is_user = matches!(&*previous, "-u" | "--user" | "--proxy-user");
        let assigned = argument.split_once('=').filter(|(name, value)| hides(name, value));
        let masked = match (argument.split_once(':'), assigned) {
            _ if is_value && (is_named || (is_login && previous == "-p")) => MASK.into(),
            _ if takes_p && argument.len() > 2 && argument.starts_with("-p") => format!("-p{MASK}"),
            (Some((user, password)), _)
                if is_user
                    && user.parse::<u32>().is_err()
                    && !user.starts_with('+')
                    && is_literal(password) =>
            {
                format!("{user}:{MASK}")
            }
            _ if is_script && (starts_with_shell || follows_shell) => mask(argument).into_owned(),
            (_, Some((name, _))) if !is_script => format!("{name}={MASK}"),
            _ => mask_within(argument, Quoting::Expanded).into_owned(),
        };
        follows_shell = if is_value { is_shell(argument) } else { follows_shell };
        previous = std::mem::replace(argument, masked);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_judged_by_their_words() {
        let secret = "ANTHROPIC_API_KEY GH_TOKEN AWS_SECRET_ACCESS_KEY PGPASSWORD MYSQL_PWD \
                      npm_config__authToken SENTRY_DSN api-key";
        let plain = "PATH PWD OLDPWD SSH_AUTH_SOCK GIT_AUTHOR_NAME XAUTHORITY GIT_ASKPASS \
                     TOKENIZERS_PARALLELISM MAX_TOKENS GIT_CONFIG_KEY_0 KEYBOARD SSL_KEY_FILE";
        secret.split_whitespace().for_each(|name| assert!(is_secret_name(name), "{name}"));
        plain.split_whitespace().for_each(|name| assert!(!is_secret_name(name), "{name}"));
        assert!(is_secret_variable("DATABASE_URL", "postgres://app:hunter2@db/app"));
        assert!(!is_secret_variable("DATABASE_URL", "postgres://app@db:5432/app"));
    }

    #[test]
    fn secrets_in_a_command_line_are_masked() {
        for (text, masked) in [
            ("git clone https://me:p@ss@host/x", "git clone https://me:***@host/x"),
            (
                "curl 'http://h/?a=1&access_token=abc&b=2'",
                "curl 'http://h/?a=1&access_token=***&b=2'",
            ),
            ("curl -H 'Authorization: Bearer abc' h", "curl -H 'Authorization: Bearer ***' h"),
            ("curl -u me:pw h", "curl -u me:*** h"),
            (
                "API_KEY='a b' run --password x --token=y",
                "API_KEY=*** run --password *** --token=***",
            ),
            ("T=ghp_madeupmadeupmadeupmadeup; x", "T=***; x"),
            ("GH_TOKEN=ghp_madeupmadeupmadeupmadeup", "GH_TOKEN=***"),
            (r#"-d {"password": "a b"}"#, r#"-d {"password": "***"}"#),
        ] {
            assert_eq!(mask(text), masked);
        }
    }

    #[test]
    fn ordinary_command_lines_stay_whole() {
        for text in
            ["gcc -std=c11 -DX=1 a.c", "ssh://git@host:22/x", "run -u 1000:1000", "x --no-auth -v"]
        {
            assert_eq!(mask(text), text);
        }
    }

    #[test]
    fn text_that_holds_no_secret_stays_as_typed() {
        for text in [
            "echo key=$API_KEY; token=$(id); sort --key=2",
            "sort --key 2,2n --key=1.3 f; date -u +%H:%M",
            r#"TOKEN="${GH_TOKEN}" PASSWORD="$(cat f)" secret=`cat f` key=$1 KEY=${K:-} x"#,
            r#"curl -H "Authorization: Bearer $token" -u "$USER:$PASS" https://me:$PW@h/?key=$K&a=1"#,
            r#"curl -d "{\"password\": \"$PW\"}" --token "$t""#,
            "sh -c 'API_KEY=$OTHER_KEY run'; docker run -u $(id -u):$(id -g) x",
            "grep 'password=' f; echo 'done'; PASSWORD= x; TOKEN='' y",
            "x --key=./tls/a.key --key /etc/tls/a.pem KEY=$HOME/.ssh/id --auth=none USE_AUTH=1",
            "python3 -c 'sorted(x, key=len); f(key=lambda a: a, token=os.environ[1])'",
            "KEY=$(cat f); echo a; cat <<< 'b' <<EOF\ntoken=$t\nEOF",
            "psql --no-password db; npm_config_registry_mirror=x npm i",
        ] {
            assert_eq!(mask(text), text);
            let mut argv = ["sh", "-c", text].map(String::from);
            mask_arguments(&mut argv);
            assert_eq!(argv[2], text);
        }
    }

    #[test]
    fn a_secret_that_only_resembles_such_text_is_masked() {
        for text in [
            "PASSWORD='$hunter'",
            "PASSWORD='$HUNTER'",
            "PASSWORD=$'hunter'",
            "PASSWORD=$2b$10$hunter",
            "PASSWORD=${A}hunter",
            "PASSWORD=$(id)hunter",
            "PASSWORD=\\$hunter",
            "PASSWORD=./hunter",
            "TOKEN=${T:-hunter}",
            "TOKEN=\"$A hunter\"",
            "KEY=/hunter/abc",
            "x --key=2hunter",
            "curl -u 'me:$hunter'",
            "curl -u me+x:hunter",
            "x 'password='hunter'' --password 'hunter 2'",
            "T=$(x --password=hunter)",
            "KEY=$(echo npm_hunterhunterhunter)",
            r#"PASSWORD="$(echo hunter== | base64 -d)""#,
            r#"TOKEN="$(printf hunter2)""#,
            r#"TOKEN="$(printf "%s" "hunter2")""#,
            "TOKEN=$(base64 -d <<< hunter) x",
            "TOKEN=`/bin/echo hunter`",
            "cat <<'EOF' > .env\nPASSWORD=$hunter1\nEOF",
            "cat <<- \\EOF\nPASSWORD=$hunter1\nEOF",
            r#"python3 -c 'connect(password="$hunter1")'"#,
        ] {
            assert!(!mask(text).to_lowercase().contains("hunter"), "{}", mask(text));
        }
        assert_eq!(mask("PASSWORD=12 KEY=123456"), "PASSWORD=*** KEY=***");
    }

    #[test]
    fn an_option_marks_the_next_argument() {
        let masked = |argv: &[&str]| {
            let mut argv: Vec<_> = argv.iter().map(|&word| word.to_owned()).collect();
            mask_arguments(&mut argv);
            argv.join("|")
        };
        assert_eq!(masked(&["x", "--api-key", "a b", "y"]), "x|--api-key|***|y");
        assert_eq!(masked(&["env", "PASS=a b", "x"]), "env|PASS=***|x");
        assert_eq!(masked(&["sh", "-c", "PASS=a run it"]), "sh|-c|PASS=*** run it");
        assert_eq!(masked(&["mysql", "-pa", "-u", "me"]), "mysql|-p***|-u|me");
        assert_eq!(
            masked(&["python3", "-c", r#"f(password="$ecret")"#]),
            "python3|-c|f(password=***)"
        );
        assert_eq!(masked(&["env", "/bin/sh", "-ec", "KEY=$k x"]), "env|/bin/sh|-ec|KEY=$k x");
        assert_eq!(masked(&["sh", "-c", "KEY=$(echo a) run"]), "sh|-c|KEY=*** run");
        assert_eq!(masked(&["env", "KEY=$(echo a)"]), "env|KEY=***");
        assert_eq!(masked(&["mkdir", "-p", "a"]), "mkdir|-p|a");
        assert_eq!(
            masked(&["sort", "--key=2", "--key", "3n", "key="]),
            "sort|--key=2|--key|3n|key="
        );
        assert_eq!(masked(&["x", "--password", "$hunter", "PASS=$x"]), "x|--password|***|PASS=***");
    }
}
