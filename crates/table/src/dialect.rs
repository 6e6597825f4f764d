//! How a file that another system sends or takes is laid out. The same settings describe a file
//! coming in and one going out, and what is written under them reads back exactly.

use chrono::format::{Item, Parsed, StrftimeItems};
use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime};
use encoding_rs::Encoding;

use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::properties::SettingGroup;

pub const DIALECT_KEYS: [&str; 17] = [
    "format",
    "dialect",
    "rename",
    "columns",
    "encoding",
    "line-end",
    "date-format",
    "timestamp-format",
    "decimal-mark",
    "header",
    "widths",
    "delimiter",
    "quote",
    "escape",
    "null",
    "skip-lines",
    "trailer",
];
/// Those that state how text is cut into rows and fields, so that none of that is guessed.
const LAYOUT_KEYS: &[&str] = DIALECT_KEYS.split_at(9).1;
const MAX_SKIPPED_LINES: usize = 1000;
const MAX_RECORD_WIDTH: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    Csv,
    Fixed,
    Jsonl,
    Parquet,
    Xlsx,
}

/// A named way to separate, quote and escape fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TextDialect {
    Rfc4180,
    /// Tabs, with no quotes or escapes.
    Tsv,
    /// PostgreSQL's `COPY` and `\copy` in their text format.
    PgText,
    /// MySQL's `SELECT ... INTO OUTFILE` and `mysqldump --tab`.
    MysqlTab,
    /// `mysql --batch`.
    MysqlBatch,
}

impl TextDialect {
    /// Whether a database writes it, with backslash escapes and a word for null.
    pub fn is_dump(self) -> bool {
        !matches!(self, Self::Rfc4180 | Self::Tsv)
    }

    pub fn is_mysql(self) -> bool {
        matches!(self, Self::MysqlTab | Self::MysqlBatch)
    }
}

#[derive(Clone, Debug)]
pub struct Dialect {
    pub format: Option<FileFormat>,
    pub named: Option<TextDialect>,
    /// Whether the settings state the layout of text. Otherwise a file's header shows it.
    pub is_declared: bool,
    /// The file's columns in order, if they are stated. Coming in, `-` skips one.
    pub columns: Vec<String>,
    pub has_header: bool,
    /// The file's name for a column, and the table's.
    pub renames: Vec<(String, String)>,
    /// In bytes of the encoding.
    pub widths: Vec<usize>,
    pub delimiter: String,
    pub quote: Option<u8>,
    pub escape: Option<u8>,
    pub null: String,
    pub encoding: Option<&'static Encoding>,
    pub line_end: Option<&'static str>,
    pub date_format: Option<TimePattern>,
    pub timestamp_format: Option<TimePattern>,
    pub has_decimal_comma: Option<bool>,
    pub skip_lines: usize,
    pub trailer: Option<Trailer>,
}

impl Default for Dialect {
    fn default() -> Self {
        Self::called(None)
    }
}

impl Dialect {
    fn called(named: Option<TextDialect>) -> Self {
        let is_csv = named.is_none_or(|it| it == TextDialect::Rfc4180);
        let null = match named {
            Some(TextDialect::MysqlBatch) => "NULL",
            Some(TextDialect::PgText | TextDialect::MysqlTab) => r"\N",
            _ => "",
        };
        Self {
            format: None,
            named,
            is_declared: false,
            columns: Vec::new(),
            has_header: true,
            renames: Vec::new(),
            widths: Vec::new(),
            delimiter: if is_csv { "," } else { "\t" }.to_owned(),
            quote: is_csv.then_some(b'"'),
            escape: named.is_some_and(TextDialect::is_dump).then_some(b'\\'),
            null: null.to_owned(),
            encoding: None,
            line_end: None,
            date_format: None,
            timestamp_format: None,
            has_decimal_comma: None,
            skip_lines: 0,
            trailer: None,
        }
    }

    pub fn read(settings: &SettingGroup) -> Result<Self> {
        use {FileFormat as F, TextDialect as D};
        let formats = [
            ("csv", F::Csv),
            ("fixed", F::Fixed),
            ("jsonl", F::Jsonl),
            ("parquet", F::Parquet),
            ("xlsx", F::Xlsx),
        ];
        let dialects = [
            ("rfc4180", D::Rfc4180),
            ("tsv", D::Tsv),
            ("pg-text", D::PgText),
            ("mysql-tab", D::MysqlTab),
            ("mysql-batch", D::MysqlBatch),
        ];
        let base = Self::called(settings.choice("dialect", &dialects)?);
        let sign = |key| settings.get(key, "one ASCII sign, or none", parse_sign);
        let pattern =
            |key| settings.get(key, "a strftime pattern with a whole date", TimePattern::new);
        let name = |text: &str| Some(text.to_owned()).filter(|name| !name.is_empty());
        let rename = |text: &str| {
            let (theirs, ours) = text.rsplit_once(':')?;
            name(theirs.trim()).zip(name(ours.trim()))
        };
        let width = |text: &str| text.parse().ok().filter(|it| (1..MAX_RECORD_WIDTH).contains(it));
        let delimiter = |text: &str| {
            unescaped(text).filter(|it| !it.contains(['\r', '\n']) && it.starts_with(is_sign))
        };
        let few = |text: &str| text.parse().ok().filter(|it| *it <= MAX_SKIPPED_LINES);
        let null = |text: &str| Some(text.to_owned()).filter(|it| !it.contains(['\r', '\n']));
        let format = settings.choice("format", &formats)?;
        let dialect = Self {
            format,
            is_declared: ["columns"].iter().chain(LAYOUT_KEYS).any(|key| settings.has(key))
                || format == Some(F::Fixed),
            columns: settings.list("columns", "a list of names", name)?,
            has_header: settings
                .choice("header", &[("true", true), ("false", false)])?
                .unwrap_or(true),
            renames: settings.list("rename", "a list such as CUST_NO:customer_id", rename)?,
            widths: settings.list("widths", "a list of numbers of bytes", width)?,
            delimiter: settings
                .get("delimiter", r"signs such as |, \t or \x01", delimiter)?
                .unwrap_or(base.delimiter),
            quote: sign("quote")?.unwrap_or(base.quote),
            escape: sign("escape")?.unwrap_or(base.escape),
            null: settings.get("null", "one line of text", null)?.unwrap_or(base.null),
            encoding: settings.get("encoding", "a name such as gbk or windows-1252", |label| {
                Encoding::for_label_no_replacement(label.as_bytes())
            })?,
            line_end: settings.choice("line-end", &[("lf", "\n"), ("crlf", "\r\n")])?,
            date_format: pattern("date-format")?,
            timestamp_format: pattern("timestamp-format")?,
            has_decimal_comma: Self::decimal_comma(settings)?,
            skip_lines: settings.get("skip-lines", "a number up to 1000", few)?.unwrap_or(0),
            trailer: settings.get(
                "trailer",
                "a line with {rows} or no braces, such as T|{rows}",
                Trailer::new,
            )?,
            ..base
        };
        dialect.check(settings)?;
        // To escape a quote with a quote is to double it, which is always understood.
        Ok(Self { escape: dialect.escape.filter(|it| Some(*it) != dialect.quote), ..dialect })
    }

    pub fn decimal_comma(settings: &SettingGroup) -> Result<Option<bool>> {
        settings.choice("decimal-mark", &[("point", false), ("comma", true)])
    }

    /// Refuses settings that contradict each other.
    fn check(&self, settings: &SettingGroup) -> Result<()> {
        let (key, is_fixed) = (|name| settings.key(name), self.format == Some(FileFormat::Fixed));
        let mut text_keys =
            LAYOUT_KEYS.iter().chain(&["date-format", "timestamp-format", "decimal-mark"]);
        if !self.is_text()
            && let Some(name) = text_keys.find(|name| settings.is_own(name))
        {
            bail!(Invalid, "{} is for csv and fixed, and {} is neither", key(name), key("format"));
        }
        if self.is_text() && !self.has_header && self.columns.is_empty() {
            bail!(Invalid, "{} is false, so {} must name them", key("header"), key("columns"));
        }
        if is_fixed && self.widths.is_empty() || !is_fixed && settings.is_own("widths") {
            bail!(Invalid, "{}=fixed and {} need each other", key("format"), key("widths"));
        }
        if is_fixed && self.encoding.is_some_and(|it| !it.is_ascii_compatible()) {
            bail!(Invalid, "{} must have ASCII's spaces and line ends for fixed", key("encoding"));
        }
        let mut signs = self.quote.iter().chain(&self.escape);
        if signs.any(|sign| self.delimiter.as_bytes().contains(sign)) {
            bail!(Invalid, "{} holds the quote or the escape", key("delimiter"));
        }
        let is_quoted = self.quote.is_some_and(|quote| self.null.as_bytes().starts_with(&[quote]));
        let is_open = self.escape.is_some_and(|escape| self.null.as_bytes().ends_with(&[escape]));
        if is_quoted || is_open || self.null.bytes().any(|it| self.delimiter.as_bytes()[0] == it) {
            bail!(Invalid, "{} would not be read as one plain field", key("null"));
        }
        Ok(())
    }

    /// Whether its files may be delimited or fixed-width text.
    pub fn is_text(&self) -> bool {
        matches!(self.format, None | Some(FileFormat::Csv | FileFormat::Fixed))
    }

    /// The database whose backslash escapes its fields have.
    pub fn dump(&self) -> Option<TextDialect> {
        self.named.filter(|named| named.is_dump() && self.escape == Some(b'\\'))
    }

    /// The table's name for a column of the file.
    pub fn table_name<'a>(&'a self, name: &'a str) -> &'a str {
        let renamed =
            self.renames.iter().find(|it| it.0.to_lowercase() == name.trim().to_lowercase());
        renamed.map_or(name, |it| &it.1)
    }

    /// The file's name for a column of the table.
    pub fn file_name<'a>(&'a self, name: &'a str) -> &'a str {
        let renamed = self.renames.iter().find(|it| it.1.to_lowercase() == name.to_lowercase());
        renamed.map_or(name, |it| &it.0)
    }
}

/// A letter or a digit could not be told from a value, or from an escape such as `\n`.
fn is_sign(character: char) -> bool {
    !character.is_ascii_alphanumeric()
}

fn parse_sign(text: &str) -> Option<Option<u8>> {
    match unescaped(text).unwrap_or_else(|| text.to_owned()).as_bytes() {
        b"none" => Some(None),
        &[sign] if is_sign(sign.into()) && !sign.is_ascii_whitespace() => Some(Some(sign)),
        _ => None,
    }
}

/// Decodes `\t`, `\\` and the likes of `\x01`.
fn unescaped(text: &str) -> Option<String> {
    let Some((before, rest)) = text.split_once('\\') else { return Some(text.to_owned()) };
    let (byte, rest) = match rest.split_at_checked(1)? {
        ("t", rest) => (b'\t', rest),
        ("\\", rest) => (b'\\', rest),
        ("x", rest) => (u8::from_str_radix(rest.get(..2)?, 16).ok()?, rest.get(2..)?),
        _ => return None,
    };
    (text.len() <= 1024).then_some(())?;
    Some(format!("{before}{}{}", char::from(byte), unescaped(rest)?))
}

/// A file's last line, which shows that the file is whole.
#[derive(Clone, Debug)]
pub struct Trailer {
    before: String,
    /// The least digits of the count of rows and the text after it, if it has a count.
    count: Option<(usize, String)>,
}

impl Trailer {
    fn new(text: &str) -> Option<Self> {
        let text = unescaped(text).filter(|it| !it.is_empty() && !it.contains(['\r', '\n']))?;
        let Some((before, rest)) = text.split_once('{') else {
            return Some(Self { before: text, count: None });
        };
        let (digits, after) = rest.strip_prefix("rows")?.split_once('}')?;
        let digits: u8 =
            if digits.is_empty() { 0 } else { digits.strip_prefix(':')?.parse().ok()? };
        let count = Some((digits.into(), after.to_owned()));
        (!after.contains('{')).then(|| Self { before: before.to_owned(), count })
    }

    pub fn spell(&self, rows: u64) -> String {
        match &self.count {
            Some((digits, after)) => format!("{}{rows:0digits$}{after}", self.before),
            None => self.before.clone(),
        }
    }

    /// The count that a line states, unless it is not this trailer. Padding is ignored.
    pub fn read(&self, line: &str) -> Option<Option<u64>> {
        let rest = line.strip_prefix(&self.before)?.trim_end_matches(' ');
        let Some((_, after)) = &self.count else { return rest.is_empty().then_some(None) };
        rest.strip_suffix(after)?.trim_matches(' ').parse().ok().map(Some)
    }
}

/// A strftime pattern for a date, or a date and a time.
#[derive(Clone, Debug)]
pub struct TimePattern(Vec<Item<'static>>);

impl TimePattern {
    /// A date in ISO's form is always read too, so a pattern must not give one another meaning.
    fn new(text: &str) -> Option<Self> {
        let pattern = Self(StrftimeItems::new(text).parse_to_owned().ok()?);
        let sample = NaiveDate::from_ymd_opt(2025, 3, 4)?.and_time(NaiveTime::MIN);
        let spelled = pattern.spell(&sample.and_utc().fixed_offset()).ok()?;
        let keeps_iso = pattern.read("2025-03-04").is_none_or(|(time, _)| time == sample);
        (keeps_iso && pattern.read(&spelled)?.0 == sample).then_some(pattern)
    }

    /// The clock's reading, and its offset in seconds if the pattern has one.
    pub fn read(&self, text: &str) -> Option<(NaiveDateTime, Option<i32>)> {
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, text, self.0.iter()).ok()?;
        let offset = parsed.offset().or(parsed.timestamp().map(|_| 0));
        let time = match parsed.hour_mod_12().is_some() || parsed.timestamp().is_some() {
            true => parsed.to_naive_datetime_with_offset(offset.unwrap_or(0)).ok()?,
            false => parsed.to_naive_date().ok()?.and_time(NaiveTime::MIN),
        };
        Some((time, offset))
    }

    pub fn spell(&self, time: &DateTime<FixedOffset>) -> Result<String> {
        let mut text = String::new();
        let written = time.format_with_items(self.0.iter()).write_to(&mut text);
        written.map(|()| text).map_err(|_| err!(Invalid, "the pattern cannot spell {time}"))
    }
}
