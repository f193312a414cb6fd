//! Decodes the Huffman code of HPACK and QPACK (RFC 7541, appendix B).
//!
//! The code is canonical: codes of one length are consecutive numbers, in the order of their
//! symbols. So the length of each symbol's code defines it.

use std::sync::LazyLock;

/// Appends the decoded `input` to `output`. Returns `None` if it is not valid.
pub fn decode(input: &[u8], output: &mut Vec<u8>) -> Option<()> {
    let table = &*TABLE;
    // The lowest `available` bits of `bits` have not been decoded yet.
    let mut bits = 0_u64;
    let mut available = 0;
    let mut input = input.iter();
    loop {
        while available < MAX_LENGTH
            && let Some(&byte) = input.next()
        {
            bits = bits << 8 | u64::from(byte);
            available += 8;
        }
        let mut lengths = MIN_LENGTH..=available.min(MAX_LENGTH);
        let found = lengths.find_map(|length| {
            let Codes { first, symbols } = &table[length];
            let index = (bits >> (available - length)).checked_sub(*first)?;
            Some((length, *symbols.get(usize::try_from(index).ok()?)?))
        });
        let Some((length, symbol)) = found else {
            // The padding is at most seven one bits. The end-of-string symbol is an error.
            let is_padding = available < 8 && bits == (1 << available) - 1;
            return is_padding.then_some(());
        };
        output.push(symbol);
        available -= length;
        bits &= (1 << available) - 1;
    }
}

/// The codes of one length.
struct Codes {
    first: u64,
    symbols: Vec<u8>,
}

/// The codes by their length.
static TABLE: LazyLock<Vec<Codes>> = LazyLock::new(|| {
    let mut table = Vec::new();
    let mut first = 0;
    for length in 0..=MAX_LENGTH {
        let has_length = |&symbol: &u8| usize::from(LENGTHS[usize::from(symbol)]) == length;
        let symbols: Vec<_> = (0..=u8::MAX).filter(has_length).collect();
        let next = (first + symbols.len() as u64) << 1;
        table.push(Codes { first, symbols });
        first = next;
    }
    table
});

const MIN_LENGTH: usize = 5;
const MAX_LENGTH: usize = 30;

/// The length in bits of the code for each byte.
#[rustfmt::skip]
const LENGTHS: [u8; 256] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28,
    28, 28, 28, 28, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 28,
     6, 10, 10, 12, 13,  6,  8, 11, 10, 10,  8, 11,  8,  6,  6,  6,
     5,  5,  5,  6,  6,  6,  6,  6,  6,  6,  7,  8, 15,  6, 12, 10,
    13,  6,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,
     7,  7,  7,  7,  7,  7,  7,  7,  8,  7,  8, 13, 19, 13, 14,  6,
    15,  5,  6,  5,  6,  5,  6,  6,  6,  5,  7,  7,  6,  6,  6,  5,
     6,  7,  6,  5,  5,  6,  7,  7,  7,  7,  7, 15, 11, 14, 13, 28,
    20, 22, 20, 20, 22, 22, 22, 23, 22, 23, 23, 23, 23, 23, 24, 23,
    24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24,
    22, 21, 20, 22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23, 23,
    21, 21, 22, 21, 23, 22, 23, 23, 20, 22, 22, 22, 23, 22, 22, 23,
    26, 26, 20, 19, 22, 23, 22, 25, 26, 26, 26, 27, 27, 26, 24, 25,
    19, 21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28, 27, 27, 27,
    20, 24, 20, 21, 22, 21, 21, 23, 22, 22, 25, 25, 24, 24, 26, 23,
    26, 27, 26, 26, 27, 27, 27, 27, 27, 28, 27, 27, 27, 27, 27, 26,
];

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(hex: &str) -> Option<Vec<u8>> {
        let mut output = Vec::new();
        decode(&hex::decode(hex).unwrap(), &mut output).map(|()| output)
    }

    #[test]
    fn the_examples_of_the_rfc_are_decoded() {
        assert_eq!(decoded("f1e3c2e5f23a6ba0ab90f4ff").unwrap(), b"www.example.com");
        let date = decoded("d07abe941054d444a8200595040b8166e082a62d1bff").unwrap();
        assert_eq!(date, b"Mon, 21 Oct 2013 20:13:21 GMT");
        // A line feed has one of the longest codes.
        assert_eq!(decoded("fffffff3").unwrap(), b"\n");
        assert_eq!(decoded("").unwrap(), b"");
    }

    #[test]
    fn long_padding_padding_with_a_zero_and_the_end_symbol_are_refused() {
        assert_eq!(decoded("1f").unwrap(), b"a");
        assert_eq!(["1fff", "1e", "ffffffff"].map(decoded), [None, None, None]);
    }
}
