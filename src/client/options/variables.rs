//! Where a command or a script names a variable that holds one of its sweep's values.

/// One place where a variable is named.
pub struct Mention<'a> {
    pub variable: &'a str,
    /// The rest of its line, on either side.
    pub before: &'a str,
    pub after: &'a str,
}

/// Those that are no comments.
pub fn code_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.trim_start().starts_with('#'))
}

fn mention_at(line: &str, at: usize) -> Mention<'_> {
    let (before, rest) = line.split_at(at);
    let after = rest.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
    Mention { variable: &rest[..rest.len() - after.len()], before, after }
}

/// Of `DUNLIN_ITEM` and `DUNLIN_COL_<name>`, in any language.
pub fn mentions(text: &str) -> impl Iterator<Item = Mention<'_>> {
    let all = code_lines(text).flat_map(|line| line.match_indices("DUNLIN_").map(|(at, _)| mention_at(line, at)));
    all.filter(|Mention { variable, .. }| {
        *variable == "DUNLIN_ITEM" || variable.strip_prefix("DUNLIN_COL_").is_some_and(|name| !name.is_empty())
    })
}

/// Each `$NAME` and `${NAME` in one line.
pub fn shell_references(line: &str) -> impl Iterator<Item = Mention<'_>> {
    line.match_indices('$').map(|(at, _)| mention_at(line, at + 1 + usize::from(line[at + 1..].starts_with('{'))))
}

impl Mention<'_> {
    pub fn is_read_by_shell(&self) -> bool {
        self.before.ends_with('$') || self.before.ends_with("${")
    }

    /// As in `${NAME:-default}` and `[ -n "$NAME" ]`: the script expects that there may be no value.
    pub fn is_optional(&self) -> bool {
        let has_default =
            self.before.ends_with("${") && self.after.trim_start_matches(':').starts_with(['-', '+', '=']);
        let (test, rest) = (self.before.trim_end_matches(['"', '$', '{']), self.after.trim_start_matches(['"', '}']));
        let is_tested =
            ["[ -n ", "[ -z ", "[ -v ", "! -z ", "test -n ", "test -z "].iter().any(|start| test.ends_with(start))
                || (test.ends_with("[ ")
                    && [" ]", " = \"\"", " == \"\"", " != \"\""].iter().any(|end| rest.starts_with(end)));
        has_default || is_tested || (!self.is_read_by_shell() && self.after.starts_with('='))
    }
}
