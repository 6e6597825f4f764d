//! A chunk's distinct values, where they repeat often enough for a dictionary to pay.

use super::pages::PAGE_BYTES;
use super::plain::PlainValue;

/// A dictionary is used where values repeat this often on average.
const MIN_REPEATS: usize = 8;

pub struct Dictionary<V> {
    pub entries: Vec<V>,
    /// For each of the chunk's values, its place among the entries.
    pub indexes: Vec<u16>,
}

impl<'a> Dictionary<&'a [u8]> {
    /// Most columns that repeat have a handful of words. Three bytes and the length tell those apart
    /// sooner than a hash of all their bytes, so they choose a place in a small table that is tried first.
    pub fn of_text(values: &[&'a [u8]]) -> Option<Self> {
        let mut recent = [None::<([u8; 4], &[u8], u16)>; 256];
        let mut hashed = Self::hash_table(values);
        Self::build(values, |text, next| {
            let Some((first, last)) = text.first().zip(text.last()) else {
                return hashed(text, next);
            };
            let sample = [*first, text[text.len() / 2], *last, text.len() as u8];
            let place = u32::from_le_bytes(sample).wrapping_mul(0x9e37_79b1) >> 24;
            match &mut recent[place as usize] {
                // The sample holds all of a word of up to three bytes, which spares a call to compare it.
                Some((its_sample, known, index))
                    if *its_sample == sample
                        && (text.len().max(known.len()) <= 3 || *known == text) =>
                {
                    *index
                }
                other => other.insert((sample, text, hashed(text, next))).2,
            }
        })
    }
}

impl<V: PlainValue> Dictionary<V> {
    /// Where values lie close together, an array does the work of a hash table.
    pub fn of_integers(values: &[V], (min, max): (V, V)) -> Option<Self>
    where
        V: Into<i128>,
    {
        let span = usize::try_from(max.into().abs_diff(min.into()));
        let Some(span) = span.ok().filter(|span| *span <= values.len()) else {
            return Self::hashed(values);
        };
        let mut known = vec![u16::MAX; span + 1];
        Self::build(values, |value, next| {
            let index = &mut known[(value.into() - min.into()) as usize];
            if *index == u16::MAX {
                // Without this hint every value stores its index, and the next equal one waits for that.
                std::hint::cold_path();
                *index = next;
            }
            *index
        })
    }

    pub fn hashed(values: &[V]) -> Option<Self> {
        Self::build(values, Self::hash_table(values))
    }

    /// An `index` for [`Dictionary::build`] that suits any values.
    fn hash_table(values: &[V]) -> impl FnMut(V, u16) -> u16 {
        let mut known = hashbrown::HashMap::with_capacity(Self::most_entries(values) + 1);
        move |value, next| *known.entry(value).or_insert(next)
    }

    fn most_entries(values: &[V]) -> usize {
        (values.len() / MIN_REPEATS).min(u16::MAX as usize - 1)
    }

    /// `index` gives a value's index, and gives it the next one if it is new.
    fn build(values: &[V], mut index: impl FnMut(V, u16) -> u16) -> Option<Self> {
        let most = Self::most_entries(values);
        let (mut entries, mut indexes, mut bytes) = (Vec::new(), vec![0; values.len()], 0);
        for (value, slot) in values.iter().zip(&mut indexes) {
            *slot = index(*value, entries.len() as u16);
            if usize::from(*slot) == entries.len() {
                entries.push(*value);
                bytes += value.plain_len();
                if entries.len() > most || bytes > PAGE_BYTES {
                    return None;
                }
            }
        }
        (!entries.is_empty()).then_some(Self { entries, indexes })
    }
}
