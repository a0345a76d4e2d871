//! The lines that agents put around each command that their model asks for.

/// What the model asked for, if `text` has the form of a known wrapper.
pub fn inner_command(text: &str) -> Option<String> {
    let inner = claude_code(text).or_else(|| codex(text)).or_else(|| gemini_cli(text))?;
    Some(inner.trim().to_owned()).filter(|inner| !inner.is_empty())
}

/// `source SNAPSHOT && … && eval 'COMMAND' < /dev/null && pwd -P >| FILE`
fn claude_code(text: &str) -> Option<String> {
    let (body, file) = text.rsplit_once(" && pwd -P >| ")?;
    let quoted = body.strip_prefix("eval ").or_else(|| Some(body.split_once(" && eval ")?.1))?;
    let mut words = shlex::split(quoted)?.into_iter();
    let inner = words.next()?;
    let is_input = |word: String| ["<", "/dev/null", "</dev/null"].contains(&&*word);
    (file.ends_with("cwd") && words.all(is_input)).then_some(inner)
}

/// `if . SNAPSHOT …; fi`, and on a line of its own `exec SHELL -c 'COMMAND'`.
fn codex(text: &str) -> Option<String> {
    let (start, rest) = text.split_once("\nexec ")?;
    let [_, option, inner] = <[_; 3]>::try_from(shlex::split(rest)?).ok()?;
    (start.contains("/shell_snapshots/") && option == "-c").then_some(inner)
}

/// `shopt -u promptvars …; { COMMAND }; __code=$?; …`, or the same with a subshell.
fn gemini_cli(text: &str) -> Option<String> {
    let (body, _) = text.strip_prefix("shopt -u promptvars ")?.rsplit_once("__code=$?")?;
    let body = body.trim_end().trim_end_matches(';');
    let (open, close) = if body.ends_with(')') { ('(', ')') } else { ('{', '}') };
    let starts = |at: &usize| body[..*at].ends_with("; ") || body[..*at].ends_with('\n');
    let start = body.match_indices(open).map(|(at, _)| at).find(starts)?;
    Some(body[start + 1..].strip_suffix(close)?.trim_end().trim_end_matches(';').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_agents_wrapper_gives_its_command_and_nothing_else_does() {
        let wrapped = [
            "source /h/.claude/shell-snapshots/s.sh 2>/dev/null || true && shopt -u extglob && \
             eval 'echo '\"'\"'a b'\"'\"' && ls' \\< /dev/null && pwd -P >| /tmp/claude-1f-cwd",
            "if . '/h/.codex/shell_snapshots/s.sh' >/dev/null 2>&1; then :; fi\n\n\
             exec '/bin/bash' -c \"echo 'a b' && ls\"",
            "shopt -u promptvars nullglob; { echo 'a b' && ls; }; __code=$?; pgrep -g 0; exit $__code;",
        ];
        for text in wrapped {
            assert_eq!(inner_command(text).as_deref(), Some("echo 'a b' && ls"), "{text}");
        }
        for text in
            ["ls", "eval ls", "eval ls; rm x && pwd -P >| /tmp/claude-1f-cwd", "a\nexec b -c d"]
        {
            assert_eq!(inner_command(text), None, "{text}");
        }
    }
}
