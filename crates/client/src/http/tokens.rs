//! A text's tokens, estimated without a vocabulary from where a tokenizer would cut it.

use std::hint::select_unpredictable;

use Class::*;

/// Past this many bytes a request is sampled, so that a large one costs little more to size.
const FULL_SCAN_BYTES: u64 = 32 * 1024;
/// This and the sizes on either side are powers of two, because offsets are masked with them.
const WINDOW_BYTES: u64 = 64;
/// Each doubling of the offset gets this many windows, so the sample thins as the text grows.
const WINDOWS_PER_DOUBLING: u64 = 256;
/// A window may open inside a word or a number, so the bytes before it are read but not priced.
const LEAD_IN_BYTES: usize = 12;
/// Prices are in hundredths of a token, fitted to OpenAI's `o200k_base`.
const TOKEN: u8 = 100;
/// A provider's own vocabulary may be smaller, and too low an estimate draws 429s. So text that
/// packs unusually well is raised towards the usual rate, by up to this factor.
const MAX_CAUTION: f64 = 1.2;
const USUAL_BYTES_PER_TOKEN: f64 = 4.0;

#[derive(Default)]
pub(super) struct TextTokens {
    offset: u64,
    price: u64,
}

impl TextTokens {
    pub fn add(&mut self, text: &str) {
        let (start, end) = (self.offset, self.offset + text.len() as u64);
        let within = |offset: u64| (offset.clamp(start, end) - start) as usize;
        self.price += scan(text.as_bytes(), 0, within(FULL_SCAN_BYTES));
        let mut at = start.max(FULL_SCAN_BYTES);
        while at < end {
            let stride = (1 << at.ilog2()) / WINDOWS_PER_DOUBLING;
            let block = at & !(stride - 1);
            // A hash places the window in its block, or it could hit one column of every row.
            let hash = block.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let hash = (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
            let from = block + (hash & (stride - WINDOW_BYTES));
            let price = scan(text.as_bytes(), within(from), within(from + WINDOW_BYTES));
            self.price += price * (stride / WINDOW_BYTES);
            at = block + stride;
        }
        self.offset = end;
    }

    pub fn total(&self) -> f64 {
        let scanned = self.price as f64 / f64::from(TOKEN);
        (self.offset as f64 / USUAL_BYTES_PER_TOKEN).clamp(scanned, MAX_CAUTION * scanned)
    }
}

/// The price of `text[from..to]`.
fn scan(text: &[u8], from: usize, to: usize) -> u64 {
    if from == to {
        return 0;
    }
    let (mut bytes, mut classes, mut digits) = (0_u64, Newline as usize, 0);
    let mut price = |&byte: &u8| {
        let (class, own) = BYTES[usize::from(byte)];
        bytes = (bytes << 8) | u64::from(byte);
        classes = (classes * CLASSES.len() + class as usize) % CUTS.len();
        // Numbers are cut into groups of three digits.
        digits = select_unpredictable(class == Digit, [1, 2, 3, 1][digits % 4], 0);
        let group = u64::from(digits == 1) * u64::from(TOKEN);
        // Vocabularies hold long runs of one character, for indents, rules and drawn boxes.
        let repeats = (bytes ^ (bytes >> 8)) as u16 == 0;
        let draws = ((bytes ^ (bytes >> 24)) as u32 | u32::from(byte ^ 0xe2)) == 0;
        let usual = u64::from(CUTS[classes]) + u64::from(own);
        group + select_unpredictable(repeats | draws, REPEATS[class as usize], usual)
    };
    text[from.saturating_sub(LEAD_IN_BYTES)..from].iter().for_each(|byte| _ = price(byte));
    text[from..to].iter().map(price).sum()
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Vowel,
    Consonant,
    Upper,
    Digit,
    Space,
    Newline,
    Mark,
    Wide,
}

const CLASSES: [Class; 8] = [Vowel, Consonant, Upper, Digit, Space, Newline, Mark, Wide];
/// What one more of the same character costs, for each of `CLASSES`.
const REPEATS: [u64; 8] = [15, 15, 15, 0, 1, 6, 2, 10];

/// Each byte's class, and what it costs wherever it stands.
static BYTES: [(Class, u8); 256] = {
    let (mut table, mut byte) = ([(Mark, 0); 256], 0);
    while byte < table.len() {
        table[byte] = match byte as u8 {
            b'a' | b'e' | b'i' | b'o' | b'u' | b'y' => (Vowel, 0),
            // Letters that are rare in English suggest a name, another language or an encoding.
            b'j' | b'k' | b'q' | b'x' | b'z' => (Consonant, 90),
            b'J' | b'K' | b'Q' | b'X' | b'Z' => (Upper, 90),
            b'a'..=b'z' => (Consonant, 0),
            b'A'..=b'Z' => (Upper, 0),
            b'0'..=b'9' => (Digit, 0),
            b' ' => (Space, 0),
            b'\n' | b'\r' => (Newline, 0),
            0x00..=0x7f => (Mark, 0),
            // Any other character is priced at its first byte, which tells its script.
            0x80..=0xbf => (Wide, 0),
            0xd0..=0xd3 => (Wide, 16),        // Cyrillic
            0xce..=0xe0 => (Wide, 25),        // Greek, Hebrew, Arabic, Indic and Thai
            0xc0..=0xcd | 0xe1 => (Wide, 50), // Accented Latin
            0xe2 => (Wide, 100),              // Typographic marks and symbols
            0xe3 | 0xea..=0xed => (Wide, 60), // Kana and Hangul
            0xe4..=0xef => (Wide, 75),        // Chinese
            0xf0..=0xff => (Wide, 150),       // Emoji
        };
        byte += 1;
    }
    table
};

/// What a byte costs for how likely it is to start a token, by its class and the two before it.
static CUTS: [u8; 512] = {
    let (mut table, mut index) = ([0; 512], 0);
    while index < table.len() {
        table[index] = match (CLASSES[index / 64], CLASSES[index / 8 % 8], CLASSES[index % 8]) {
            // A single space joins a word or a mark, but not a number.
            (_, Space, Space | Digit) => TOKEN,
            (_, _, Space | Digit) | (_, Mark | Newline, Newline) => 0,
            (Mark, Mark, Mark) => 15,
            (_, Mark, Mark) => 0,
            (_, _, Mark | Newline) => TOKEN,
            // The rest are letters. A word often takes in a lone mark before it, as in `.len`.
            (Space | Mark, Mark, _) | (_, Space | Newline | Digit, _) => 95,
            (_, Mark, Upper) => 70,
            (_, Mark, _) => 10,
            (_, Vowel | Consonant, Upper) | (_, Wide, Vowel | Consonant | Upper) => 80,
            // Mixed case and clusters of consonants are seldom part of a known word.
            (Upper, Upper, Vowel | Consonant) => 140,
            (_, Upper, Upper) => 12,
            (Consonant, Consonant, Consonant) => 50,
            _ => 0,
        };
        index += 1;
    }
    table
};

#[test]
fn a_sample_agrees_with_a_full_scan_of_periodic_text() {
    for width in [64, 100, 512, 1024, 4096] {
        let row = "12,".repeat(width / 8) + &"m".repeat(width - width / 8 * 3);
        let (mut tokens, rows) = (TextTokens::default(), (4 << 20) / width);
        (0..rows).for_each(|_| tokens.add(&row));
        let ratio = tokens.price as f64 / (scan(row.as_bytes(), 0, width) * rows as u64) as f64;
        assert!((0.9..1.1).contains(&ratio), "{ratio} with rows of {width} bytes");
    }
}
