//! Cuts a held key out of text, whether it is written plainly or with JSON or URL escapes.

use memchr::memmem;

const REPLACEMENT: &[u8] = b"[key]";
/// A shorter key, such as a local server's `EMPTY`, may be an ordinary word of a model's output.
const MIN_UNIQUE_KEY_BYTES: usize = 16;

/// Returns `None` if `text` does not have the key.
pub(crate) fn redact_key(text: &[u8], key: &[u8], is_error: bool) -> Option<Vec<u8>> {
    let has = |part: &[u8]| memmem::find(text, part).is_some();
    let has_error =
        || is_error || [&b"\"error\":{"[..], b"\"error\": {", b"\"error\","].into_iter().any(has);
    let may_have_key = has(key)
        || memchr::memchr2_iter(b'\\', b'%', text)
            .any(|index| matches!(text.get(index + 1), Some(b'u' | b'/' | b'2' | b'3')));
    if !may_have_key || key.len() < MIN_UNIQUE_KEY_BYTES && !has_error() {
        return None;
    }
    let (mut parts, mut start) = (Vec::new(), 0);
    for index in memchr::memchr3_iter(key[0], b'\\', b'%', text) {
        let is_inside_escape = text[index] == b'\\' && index > 0 && text[index - 1] == b'\\';
        if index >= start
            && !is_inside_escape
            && let Some(rest) =
                key.iter().try_fold(&text[index..], |rest, byte| strip_character(rest, *byte))
        {
            parts.extend([&text[start..index], REPLACEMENT]);
            start = text.len() - rest.len();
        }
    }
    parts.push(&text[start..]);
    (start > 0).then(|| parts.concat())
}

/// JSON that is quoted inside JSON has several backslashes in an escape.
fn strip_character(text: &[u8], byte: u8) -> Option<&[u8]> {
    let backslash_count = text.iter().take_while(|first| **first == b'\\').count();
    let is_hex_of_byte = |digits: [u8; 2]| {
        str::from_utf8(&digits).is_ok_and(|digits| u8::from_str_radix(digits, 16) == Ok(byte))
    };
    match (backslash_count, &text[backslash_count..]) {
        (1.., [b'u', b'0', b'0', high, low, rest @ ..]) | (0, [b'%', high, low, rest @ ..])
            if is_hex_of_byte([*high, *low]) =>
        {
            Some(rest)
        }
        (1.., rest) if byte == b'\\' => Some(rest),
        (1.., [b'/', rest @ ..]) if byte == b'/' => Some(rest),
        (0, [first, rest @ ..]) if *first == byte => Some(rest),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_found_in_any_mix_of_escapes() {
        for spelling in
            ["sk/A+b=", r"sk\/A\u002Bb\u003d", r"\u0073k\\\/A\\u002bb=", "sk%2FA%2Bb%3D"]
        {
            let redacted =
                redact_key(format!("ssk {spelling}, {spelling}.").as_bytes(), b"sk/A+b=", true);
            assert_eq!(redacted.unwrap(), b"ssk [key], [key].", "{spelling}");
        }
    }

    #[test]
    fn a_short_key_stays_in_a_models_output() {
        assert_eq!(redact_key(br#"{"error":null,"text":"EMPTY"}"#, b"EMPTY", false), None);
        assert!(redact_key(br#"{"error":{"message":"EMPTY"}}"#, b"EMPTY", false).is_some());
    }
}
