//! Adds the check's account to a cloud-config. No I/O.
//!
//! The text is edited, not parsed and written out again: with jinja in it, it need not be YAML yet, and
//! cloud-init's YAML 1.1 gives unquoted words meanings that a round trip would change.

use serde_json::json;

pub const NAME: &str = "capk";

pub fn is_cloud_config(data: &[u8]) -> bool {
    let lines = data.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    let mut header = lines
        .filter(|line| !line.is_empty())
        .take_while(|line| line.starts_with(b"#"));
    header.any(|line| line.split(u8::is_ascii_whitespace).next() == Some(b"#cloud-config"))
}

/// The account goes first, since of two with one name cloud-init prefers the first.
pub fn add(data: &[u8], authorized_key: &str, token: &str) -> Result<String, &'static str> {
    let text = std::str::from_utf8(data).map_err(|_| "it is not UTF-8")?;
    let account = json!({
        "name": NAME,
        "gecos": format!("CAPK User {token}"),
        "sudo": "ALL=(ALL) NOPASSWD:ALL",
        "groups": "users, admin",
        "ssh_authorized_keys": [authorized_key],
    });
    let lines = content_lines(text);
    let (start, first) = lines.first().copied().unwrap_or((text.len(), ""));
    if first.trim_start().starts_with(['{', '[']) && !first.trim_start().starts_with("{%") {
        return Err("it must be a block mapping, with one key to a line");
    }
    let margin = indentation(first);
    let insert = |at: usize, addition: String| format!("{}{addition}{}", &text[..at], &text[at..]);
    // With no list cloud-init makes the image's default user, so a new list must ask for it.
    let new_list = format!("\n{margin}- {account}\n{margin}- default");

    let users = lines
        .iter()
        .enumerate()
        .rev()
        .find_map(|(index, (offset, line))| {
            let line_end = offset + line.len();
            let keyed = ["users", "\"users\"", "'users'"]
                .iter()
                .find_map(|key| line.strip_prefix(margin)?.strip_prefix(key))?;
            let value = keyed.trim_start().strip_prefix(':')?;
            Some((index, line_end - value.len(), value))
        });
    let Some((index, value_start, value)) = users else {
        let line_break = if text[..start].ends_with('\n') { "" } else { "\n" };
        return Ok(insert(start, format!("{line_break}{margin}users:{new_list}\n")));
    };
    // An anchor or a tag stays before the list.
    let list = without_properties(value);
    let (value_start, value) = (value_start + value.len() - list.len(), list);
    if value
        .split_whitespace()
        .next()
        .is_some_and(|word| ["null", "Null", "NULL", "~"].contains(&word))
    {
        return Ok(insert(value_start, format!("{new_list} #")));
    }
    let is_blank = value.trim().is_empty() || value.trim_start().starts_with('#');
    let (offset, value) = if is_blank {
        lines.get(index + 1).copied().unwrap_or_default()
    } else {
        (value_start, value)
    };
    let indent = indentation(value);
    match value.trim_start() {
        flow if flow.starts_with('[') => Ok(insert(offset + indent.len() + 1, format!("{account}, "))),
        item if is_blank && (item == "-" || item.starts_with("- ")) => {
            Ok(insert(offset, format!("{indent}- {account}\n")))
        }
        next if is_blank && indent.len() <= margin.len() && !next.starts_with('{') => {
            Ok(insert(value_start, new_list))
        }
        _ => Err("its `users` must be a plain list"),
    }
}

fn without_properties(mut value: &str) -> &str {
    while value.trim_start().starts_with(['&', '!']) {
        value = value
            .trim_start()
            .trim_start_matches(|letter: char| !letter.is_whitespace());
    }
    value
}

/// The lines that are not blank, comments, directives or the document's start, each with its offset.
fn content_lines(text: &str) -> Vec<(usize, &str)> {
    let mut next = 0;
    let lines = text.split_inclusive('\n').map(|line| {
        next += line.len();
        (next - line.len(), line.trim_end())
    });
    lines
        .filter(|(_, line)| {
            !(line.is_empty()
                || line.trim_start().starts_with('#')
                || line.starts_with('%')
                || line.starts_with("---"))
        })
        .collect()
}

fn indentation(line: &str) -> &str {
    &line[..line.len() - line.trim_start().len()]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    const HEADER: &str = "## template: jinja\n#cloud-config\n";

    #[test]
    fn only_a_cloud_config_takes_an_account() {
        for (data, expected) in [
            (HEADER, true),
            ("\n#cloud-config\r\na: b", true),
            ("#cloud-config-archive\n- a", false),
            ("#!/bin/sh\necho\n#cloud-config", false),
            ("{\"ignition\": {}}", false),
        ] {
            assert_eq!(is_cloud_config(data.as_bytes()), expected, "{data}");
        }
    }

    #[test]
    fn the_account_joins_the_users_and_all_else_stays() {
        for (body, others) in [
            ("", json!(["default"])),
            ("# only this", json!(["default"])),
            ("---\nruncmd: [a]\n...\n", json!(["default"])),
            ("  runcmd: [a]", json!(["default"])),
            ("a: |\n  users:\n  - b\nusers_extra: 1\n", json!(["default"])),
            ("users:\nruncmd: [a]\n", json!(["default"])),
            ("users: # none", json!(["default"])),
            ("users: null\nruncmd: [a]\n", json!(["default"])),
            ("users: ~ # none\r\n", json!(["default"])),
            ("%YAML 1.1\n---\nruncmd: [a]\n", json!(["default"])),
            ("users: &all\n- a\n", json!(["a"])),
            ("users: !!seq &all [a]\n", json!(["a"])),
            (
                "users:\n- &first {name: a}\n- *first\n",
                json!([{ "name": "a" }, { "name": "a" }]),
            ),
            ("users: []\n", json!([])),
            ("'users' : [a,\n  b]\n", json!(["a", "b"])),
            ("users:\n  [a]\n", json!(["a"])),
            ("users:\r\n- a\r\nb: c\r\n", json!(["a"])),
            (
                "b: c\nusers: # ours\n\n    # first\n    -\n      name: a\n    - default",
                json!([{ "name": "a" }, "default"]),
            ),
        ] {
            let source = format!("{HEADER}{body}");
            let text = add(source.as_bytes(), "key AAAA", "token").unwrap();
            assert!(text.starts_with(HEADER), "{text}");
            let mut parsed: Value =
                serde_saphyr::from_str(&text).unwrap_or_else(|error| panic!("{text}: {error}"));
            let users = parsed["users"].take();
            assert_eq!(
                (&users[0]["name"], &users[0]["ssh_authorized_keys"][0]),
                (&json!(NAME), &json!("key AAAA"))
            );
            assert_eq!(json!(users.as_array().unwrap()[1..]), others, "{text}");
            let mut original = serde_saphyr::from_str::<Value>(&source).unwrap_or_default();
            original["users"] = Value::Null;
            assert_eq!(parsed, original, "{text}");
        }
    }

    #[test]
    fn jinja_stays_as_it_is() {
        let body = "hostname: {{ ds.meta_data.hostname }}\n{% if a %}\nmode: 0644\n{% endif %}\n";
        assert!(
            add(format!("{HEADER}{body}").as_bytes(), "key", "token")
                .unwrap()
                .ends_with(body)
        );
    }

    #[test]
    fn what_cannot_take_an_account_says_why() {
        for (body, cause) in [
            (&b"a: \xff"[..], "UTF-8"),
            (b"{\"users\": []}", "block mapping"),
            (b"users: a, b", "plain list"),
            (b"a: &list [b]\nusers: *list", "plain list"),
            (b"users:\n  a: {}", "plain list"),
            (b"users:\n{% for a in b %}\n- a\n{% endfor %}", "plain list"),
        ] {
            assert!(
                add(&[HEADER.as_bytes(), body].concat(), "key", "token")
                    .unwrap_err()
                    .contains(cause),
                "{cause}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn text_is_only_ever_added(body in "(users|:| |\u{a0}|\n|\r\n|-|\\[|#|é|a|&|!|~|%){0,14}") {
            let source = format!("{HEADER}{body}");
            if let Ok(text) = add(source.as_bytes(), "key", "token") {
                let same_start = source.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count();
                prop_assert!(text.contains("token") && text.as_bytes().ends_with(&source.as_bytes()[same_start..]));
            }
        }
    }

    #[test]
    fn fuzz_user_data() {
        let samples = [
            "#cloud-config\nwrite_files:\n- path: /a\n  content: |\n    users:\n    - b\nusers:\n- name: a\n  sudo: b\nruncmd: [a]\n",
            "## template: jinja\n#cloud-config\n---\nhostname: '{{ a }}'\nusers: [a, {name: b}]\n",
        ];
        capkv_fuzz::run(&samples, |input| {
            let Some(text) = is_cloud_config(input)
                .then(|| add(input, "key", "token").ok())
                .flatten()
            else {
                return false;
            };
            let same_start = input
                .iter()
                .zip(text.bytes())
                .take_while(|(a, b)| *a == b)
                .count();
            assert!(
                text.as_bytes().ends_with(&input[same_start..]) && text.contains("token"),
                "text was lost"
            );
            true
        });
    }
}
