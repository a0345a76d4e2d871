//! Taking the secrets out of a settings file, and leaving the rest as it is.
//!
//! A secret is removed rather than masked, since a tool would send the mask to its server.

use super::{PATTERNS, is_secret_name};
use regex::{Captures, Regex};
use std::sync::LazyLock;

/// Maven's and NuGet's elements that hold only logins.
const LOGIN_ELEMENTS: [&str; 3] = ["server", "packageSourceCredentials", "apikeys"];
/// Those that [`is_secret_name`] does not know.
const SECRET_ENDINGS: [&str; 7] =
    ["AuthIdent", "AlwaysAuth", "Key", "Pass", "Pwd", "Pat", "sonar.login"];

struct Syntax {
    /// `user:password@` or `token@`. Java's properties have a backslash before each colon.
    login: Regex,
    /// conda's `/t/TOKEN`.
    token_folder: Regex,
    /// TOML's, which may span lines.
    long_string: Regex,
    /// In a URL's query, or one of Java's `-D` options.
    query_pair: Regex,
    /// The indent and the key of a line of INI, TOML, YAML, properties or `.yarnrc`.
    key: Regex,
    /// A pair within a table of TOML or YAML on one line.
    inline_pair: Regex,
    /// An element with only text in it, or NuGet's `<add key=… />`.
    element: Regex,
    attribute: Regex,
    blocks: Regex,
    /// `${NAME}`, `${env.NAME}`, `${NAME:-}`, `$NAME` or `%NAME%`.
    reference: Regex,
}

static SYNTAX: LazyLock<Syntax> = LazyLock::new(|| {
    let build = |pattern: &str| Regex::new(pattern).expect("the tests build every pattern");
    let blocks = LOGIN_ELEMENTS.map(|name| format!(r"<{name}(?:\s[^>/]*)?>.*?</{name}\s*>"));
    Syntax {
        login: build(
            r#"(\w\\?:\\?/\\?/)([^\s/'"<>]+)@|(?i:(proxy\s*[=:]\s*["']?))([\w.%-]+:[^\s/'"<>]+)@"#,
        ),
        token_folder: build(r"(https?://[^\s/]+)/t/[\w-]{6,}"),
        long_string: build(r#"(?s)([\w-]+)\s*=\s*(?:""".*?"""|'''.*?''')"#),
        query_pair: build(r#"((?:[?&]|-D)([\w.-]+)\\?=)([^\s&'"<>]+)"#),
        key: build(r#"^(\s*)(?:[#;!]+\s*)?["']?([^\s="']+?)["']?(?:\s*=|:(?:\s|$)|\s|$)"#),
        inline_pair: build(r#"[{,]\s*["']?([\w-]+)["']?\s*[=:]\s*("[^"]*"|'[^']*'|[^\s,{}\[]+)"#),
        element: build(
            r#"(?s)<([\w.-]+)(?:\s[^>]*[^>/])?>((?:[^<]|<!\[CDATA\[.*?\]\]>)*)</[\w.-]+\s*>|<add\s[^>]*>"#,
        ),
        attribute: build(r#"\s([\w.-]+)\s*=\s*("[^"]*"|'[^']*')"#),
        blocks: build(&format!("(?s){}", blocks.join("|"))),
        reference: build(r#"^["']?(?:\$\{(?:env\.)?(\w+)(?::?-)?\}|\$(\w+)|%(\w+)%)["']?$"#),
    }
});

/// Whether a value only names a variable that the session has.
type IsPassed<'a> = &'a dyn Fn(&str) -> bool;

/// A value that only names a variable stays if `is_set` has that, since the tool dies otherwise.
pub fn redact_settings(text: &str, is_set: impl Fn(&str) -> bool) -> String {
    let is_passed = |value: &str| {
        let found = SYNTAX.reference.captures(value.trim());
        found.is_some_and(|found| found.iter().skip(1).flatten().any(|name| is_set(name.as_str())))
    };
    let text = of_urls(text, &is_passed);
    let is_xml = text.trim_start_matches('\u{feff}').trim_start().starts_with('<');
    let rest = if is_xml { of_xml(&text, &is_passed) } else { of_lines(&text, &is_passed) };
    let keep = |found: &Captures| {
        // A mirror's folder may be called `pypi-virtual-production`.
        let is_a_name = ["pypi-", "sk-"].iter().any(|it| found[0].starts_with(it))
            && !found[0].contains(char::is_uppercase)
            && rest[..found.get_match().start()].ends_with(['/', '-']);
        if is_a_name { found[0].to_owned() } else { String::new() }
    };
    PATTERNS.tokens.replace_all(&rest, keep).into_owned()
}

fn is_secret_key(key: &str) -> bool {
    // npm puts a registry before the name.
    let name = key.rsplit(':').next().unwrap_or(key);
    SECRET_ENDINGS.iter().any(|it| name.ends_with(it)) || is_secret_name(name)
}

fn of_urls(text: &str, is_passed: IsPassed) -> String {
    let login = |found: &Captures| {
        let (whole, [start, login]) = found.extract();
        let secret = login.split_once(':').map_or(login, |(_, password)| password);
        if is_passed(secret) || login == "git" { whole } else { start }.to_owned()
    };
    let pair = |found: &Captures| {
        found[usize::from(is_secret_key(&found[2]) && !is_passed(&found[3]))].to_owned()
    };
    let text = SYNTAX.login.replace_all(text, login);
    let text = SYNTAX.token_folder.replace_all(&text, "$1");
    SYNTAX.query_pair.replace_all(&text, pair).into_owned()
}

/// The name and the value of a match of [`Syntax::element`].
fn setting<'a>(found: &Captures<'a>) -> (&'a str, &'a str) {
    let attribute = |name: &str| {
        let mut all = SYNTAX.attribute.captures_iter(found.get_match().as_str());
        all.find(|it| &it[1] == name)?.get(2).map(|it| it.as_str().trim_matches(['"', '\'']))
    };
    let part = |group, name| {
        found.get(group).map(|it| it.as_str()).or_else(|| attribute(name)).unwrap_or("")
    };
    (part(1, "key"), part(2, "value"))
}

fn of_xml(text: &str, is_passed: IsPassed) -> String {
    let kept_if =
        |is_kept: bool, found: &Captures| if is_kept { found[0].to_owned() } else { String::new() };
    let block = |block: &Captures| {
        let settings = SYNTAX.element.captures_iter(&block[0]).map(|it| setting(&it));
        let is_public = |name: &str| ["id", "name", "username"].contains(&&*name.to_lowercase());
        let secrets: Vec<_> = settings.filter(|(name, _)| !is_public(name)).collect();
        kept_if(!secrets.is_empty() && secrets.iter().all(|(_, value)| is_passed(value)), block)
    };
    let is_harmless = |(name, value): (&str, &str)| !is_secret_key(name) || is_passed(value);
    let text = SYNTAX.blocks.replace_all(text, block);
    let text =
        SYNTAX.element.replace_all(&text, |it: &Captures| kept_if(is_harmless(setting(it)), it));
    let attribute = |it: &Captures| kept_if(&it[1] == "key" || is_harmless((&it[1], &it[2])), it);
    SYNTAX.attribute.replace_all(&text, attribute).into_owned()
}

fn of_lines(text: &str, is_passed: IsPassed) -> String {
    let shorten = |found: &Captures| match is_secret_key(&found[1]) {
        true => format!("{} = ''", &found[1]),
        false => found[0].to_owned(),
    };
    let text = SYNTAX.long_string.replace_all(text, shorten);
    let (mut kept, mut lines) = (String::new(), text.split_inclusive('\n').peekable());
    while let Some(line) = lines.next() {
        let bare = line.trim_start_matches('\u{feff}');
        // An old login may stand anywhere in a comment.
        let mut keys = bare.split_inclusive([':', '=']).filter(|it| it.ends_with([':', '=']));
        let is_secret = |it: &str| {
            it.split([' ', ':', '=', '"']).rfind(|it| !it.is_empty()).is_some_and(is_secret_key)
        };
        if bare.trim_start().starts_with(['#', ';', '!']) && keys.any(is_secret) {
            continue;
        }
        let secret = SYNTAX.key.captures(bare).map(|it| it.extract()).filter(|(head, [_, key])| {
            // Properties may have a bare colon between the name and the value.
            let before_colon =
                key.split_once(':').map(|(name, _)| name).filter(|it| !it.starts_with(['/', '@']));
            before_colon.is_some_and(is_secret_key)
                || (is_secret_key(key) && !is_passed(&bare[head.len()..]))
        });
        let Some((_, [indent, _])) = secret else {
            kept += &without_inline_secrets(line, is_passed);
            continue;
        };
        // Its value may go on: indented, as a list, or after a backslash.
        let (indent, mut last) = (indent.len(), line);
        while let Some(more) = lines.next_if(|next| {
            let own = next.len() - next.trim_start().len();
            let is_inside = own > indent || (own == indent && next.trim_start().starts_with("- "));
            (is_inside && !next.trim().is_empty()) || last.trim_end().ends_with('\\')
        }) {
            last = more;
        }
    }
    kept
}

fn without_inline_secrets(line: &str, is_passed: IsPassed) -> String {
    let keep = |found: &Captures| {
        // Neither `${TOKEN:-}` nor its like starts a table.
        let is_in_table = !line[..found.get_match().start()].ends_with('$');
        match is_in_table && is_secret_key(&found[1]) && !is_passed(&found[2]) {
            true if found[0].starts_with('{') => "{\0".to_owned(),
            true => String::new(),
            false => found[0].to_owned(),
        }
    };
    SYNTAX.inline_pair.replace_all(line, keep).replace("{\0,", "{").replace("{\0", "{")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_keeps_its_mirror_and_loses_its_secret() {
        let cases = [
            (
                "registry=http://m.test/\r\n//m.test/:_authToken=S3\r\n",
                "registry=http://m.test/\r\n",
            ),
            ("\u{feff}_auth = S3\n; _password=S3\nalways-auth=true\nfund=false", "fund=false"),
            ("//a/:_authToken=${SET}\n//b/:_authToken=${UNSET}\n", "//a/:_authToken=${SET}\n"),
            (
                "registry \"http://m.test\"\n\"//m.test/:_authToken\" \"S3\"\n",
                "registry \"http://m.test\"\n",
            ),
            (
                "npmScopes:\n  a:\n    npmAuthIdent: >\n      S3\n    b: 1\n",
                "npmScopes:\n  a:\n    b: 1\n",
            ),
            ("index-url = https://me:S@3@m.test/simple\n", "index-url = https://m.test/simple\n"),
            ("r = { token = \"S3\", url = \"u\", password = 'S3' }\n", "r = { url = \"u\" }\n"),
            (
                "repoPassword=S\\\n3\nsigningKey=S3\norg.gradle.daemon=false\n",
                "org.gradle.daemon=false\n",
            ),
            (
                "<settings><servers><server><id>S3</id></server></servers><url>u</url><my.token>S3</my.token></settings>",
                "<settings><servers></servers><url>u</url></settings>",
            ),
            (
                "proxy=socks5://u:S3@h\ndb=x://h/?a=1&password=S3\n",
                "proxy=socks5://h\ndb=x://h/?a=1&password=\n",
            ),
            (
                "url=https\\://u\\:S3@h\nrepoPassword:S3\nnexusPwd=S3\n## _authToken=S3\n",
                "url=https\\://h\n",
            ),
            ("\"//h\": { npmAuthToken: S3, a: 1 }\n", "\"//h\": { a: 1 }\n"),
            (
                "@a:registry=http://h/\n@a:_authToken=S3\nh:8080/:_auth=S3\n",
                "@a:registry=http://h/\n",
            ),
            ("<a><gpg.passphrase><![CDATA[S<3]]></gpg.passphrase></a>", "<a></a>"),
            (
                "<a><cert path=\"p\" clearTextPassword='S3'/><add value=\"S3\" key=\"apiKey\"/></a>",
                "<a><cert path=\"p\"/></a>",
            ),
            (
                "proxy = me:S3@h:1\nargs=-Xmx2g -Dhttp.proxyPassword=S3\n# old: //r/:_authToken=S3\n",
                "proxy = h:1\nargs=-Xmx2g -Dhttp.proxyPassword=\n",
            ),
            ("r = { url = \"u\", password = \"\"\"S\n3\"\"\" }\n", "r = { url = \"u\" }\n"),
            ("<server><password>${env.SET}</password><value>S3</value></server>", ""),
        ];
        for (text, expected) in cases {
            assert_eq!(redact_settings(text, |name| name == "SET"), expected);
        }
    }

    #[test]
    fn what_holds_no_secret_is_left_as_it_is() {
        for text in [
            "index-url = https://m.test/api/pypi/pypi-virtual-production/simple\n",
            "index-url = https://me:${SET}@m.test\nnpmAuthToken: \"${SET:-}\"\nr = { token = \"$SET\" }\n",
            "<server><id>a</id><username>me</username><password>${env.SET}</password></server>",
            "<packageSourceCredentials><a><add key=\"Password\" value=\"%SET%\"/></a></packageSourceCredentials>",
        ] {
            assert_eq!(redact_settings(text, |name| name == "SET"), text);
        }
    }
}
