//! Splits arbitrary bytes under arbitrary signs. Fields must lie in order within their record, and
//! the quick search for the last record's end must agree with splitting every record.

#![no_main]

#[allow(dead_code)]
#[path = "../../../crates/input/src/source/declared/split.rs"]
mod split;

use split::{Signs, SplitRecord};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, text)) = input.split_first() else { return };
    let signs = Signs {
        delimiter: [&b"|"[..], b"\x01", b"|@|", b"||"][usize::from(choice & 3)].to_vec(),
        quote: (choice & 4 != 0).then_some(b'"'),
        escape: (choice & 8 != 0).then_some(b'\\'),
        takes_crlf: choice & 16 != 0,
    };
    let (mut at, mut record) = (0, SplitRecord::default());
    while at < text.len() {
        signs.split(text, at, usize::MAX, &mut record);
        let mut reached = at;
        for field in &record.fields {
            assert!(reached <= field.start && field.start <= field.end && field.end <= record.end);
            reached = field.end;
        }
        let Some(next) = record.next else { break };
        assert!(at <= record.end && record.end < next && text[next - 1] == b'\n');
        at = next;
    }
    assert_eq!(signs.last_record_end(text), at);
});
