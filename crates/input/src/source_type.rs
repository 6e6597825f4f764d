//! The table type that is the exact home of each of PostgreSQL's and MySQL's column types.

use iceberg::spec::{NestedField, PrimitiveType as P};

/// The comment of a column that was made from a database's begins with this.
const COMMENT: &str = "source type: ";
const MAX_DIGITS: u32 = 38;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Database {
    Postgresql,
    Mysql,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceType {
    pub element: P,
    /// How many lists lie around the element.
    pub dimensions: usize,
    /// The width of MySQL's `BIT`.
    pub bits: Option<u32>,
    pub labels: Option<Labels>,
}

/// The members of one of MySQL's `ENUM`s or `SET`s. Its log has their numbers.
#[derive(Clone, Debug, PartialEq)]
pub struct Labels {
    is_set: bool,
    names: Vec<String>,
}

impl Labels {
    /// Reads a type such as `enum('a','it''s')`.
    fn of(spelled: &str) -> Option<Self> {
        let (kind, list) = spelled.split_once("('")?;
        let is_set = kind.eq_ignore_ascii_case("set");
        let mut rest = list.chars().peekable();
        let mut names = vec![String::new()];
        while let Some(character) = rest.next() {
            if character != '\'' || rest.next_if_eq(&'\'').is_some() {
                names.last_mut()?.push(character);
            } else if rest.by_ref().find(|it| matches!(it, '\'' | ')')) == Some('\'') {
                names.push(String::new());
            } else {
                break;
            }
        }
        (is_set || kind.eq_ignore_ascii_case("enum")).then_some(Self { is_set, names })
    }

    /// An `ENUM` counts from one, with zero for the empty text. A `SET` has a bit for each member.
    pub fn spell(&self, number: i64) -> Option<String> {
        if self.is_set {
            let members = self.names.iter().zip(0..64).filter(|(_, bit)| number >> bit & 1 == 1);
            return Some(members.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(","));
        }
        let place = usize::try_from(number).ok()?.checked_sub(1);
        place.map_or(Some(String::new()), |place| self.names.get(place).cloned())
    }
}

impl From<P> for SourceType {
    fn from(element: P) -> Self {
        Self { element, dimensions: 0, bits: None, labels: None }
    }
}

impl SourceType {
    /// The home of a type as its database spells it, such as `int(11) unsigned` or `text[]`.
    pub fn of(database: Database, spelled: &str) -> Option<Self> {
        let (labels, spelled) = (Labels::of(spelled), spelled.to_lowercase());
        let (head, sizes, tail) = match spelled.split_once('(') {
            Some((head, rest)) => rest.rsplit_once(')').map(|(sizes, tail)| (head, sizes, tail))?,
            None => (&*spelled, "", ""),
        };
        let sizes: Vec<u32> = sizes.split(',').map_while(|size| size.trim().parse().ok()).collect();
        let name = format!("{head} {tail}");
        let (name, dimensions) = (name.split('[').next()?, name.matches('[').count());
        let words: Vec<_> = name.rsplit('.').next()?.split_whitespace().collect();
        let element = match database {
            Database::Postgresql => of_postgresql(&words.join(" "), &sizes, spelled.contains('-'))?,
            Database::Mysql => of_mysql(
                words.first()?,
                &sizes,
                words.contains(&"unsigned") || words.contains(&"zerofill"),
            )?,
        };
        let bits =
            sizes.first().copied().filter(|_| database == Database::Mysql && words == ["bit"]);
        Some(Self { element, dimensions, bits, labels })
    }

    /// The type of a column that was made from one of MySQL's `BIT`s.
    pub fn of_bit_column(column: &NestedField) -> Option<Self> {
        Self::of(Database::Mysql, recorded_source_type(column).filter(|it| it.starts_with("bit("))?)
    }

    /// The bytes that MySQL stores for a `BIT` with this number, which may have wrapped round.
    pub fn bytes_of_bits(&self, number: i128) -> Option<Vec<u8>> {
        let all = number.to_be_bytes();
        Some(all.get(all.len().checked_sub(self.bits?.div_ceil(8) as usize)?..)?.to_vec())
    }
}

fn of_postgresql(name: &str, sizes: &[u32], has_negative_scale: bool) -> Option<P> {
    Some(match name {
        "boolean" | "bool" => P::Boolean,
        "bit" if matches!(sizes, [] | [1]) => P::Boolean,
        "smallint" | "integer" | "int" | "int2" | "int4" | "smallserial" | "serial" => P::Int,
        "bigint" | "int8" | "bigserial" | "oid" => P::Long,
        "real" | "float4" => P::Float,
        "float" if matches!(sizes, [0..=24]) => P::Float,
        "double precision" | "float8" | "float" => P::Double,
        "numeric" | "decimal" if !has_negative_scale => {
            decimal(*sizes.first()?, sizes.get(1).copied().unwrap_or(0))?
        }
        "date" => P::Date,
        "time" | "time without time zone" => P::Time,
        "timestamp" | "timestamp without time zone" => P::Timestamp,
        "timestamptz" | "timestamp with time zone" => P::Timestamptz,
        "uuid" => P::Uuid,
        "bytea" => P::Binary,
        "text" | "character varying" | "varchar" | "character" | "char" | "\"char\"" | "bpchar"
        | "name" | "citext" | "json" | "jsonb" | "xml" | "inet" | "cidr" | "macaddr"
        | "macaddr8" | "ltree" | "bit" | "int4range" | "int8range" | "numrange" | "daterange"
        | "tsrange" | "tstzrange" => P::String,
        _ => return None,
    })
}

fn of_mysql(name: &str, sizes: &[u32], is_unsigned: bool) -> Option<P> {
    Some(match name {
        "bit" if matches!(sizes, [] | [1]) => P::Boolean,
        "int" | "integer" if is_unsigned => P::Long,
        "bigint" if is_unsigned => decimal(20, 0)?,
        "serial" => decimal(20, 0)?,
        "bool" | "boolean" | "tinyint" | "smallint" | "mediumint" | "int" | "integer" | "year" => {
            P::Int
        }
        "bigint" => P::Long,
        "float" if !matches!(sizes, [25..=u32::MAX]) => P::Float,
        "float" | "double" | "real" => P::Double,
        "decimal" | "numeric" | "dec" => {
            decimal(sizes.first().copied().unwrap_or(10), sizes.get(1).copied().unwrap_or(0))?
        }
        "date" => P::Date,
        "datetime" => P::Timestamp,
        "timestamp" => P::Timestamptz,
        "bit" | "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => {
            P::Binary
        }
        // `time` is also a length of time, of up to 838 hours either way.
        "char" | "character" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext"
        | "json" | "enum" | "set" | "time" | "uuid" | "inet4" | "inet6" => P::String,
        _ => return None,
    })
}

pub fn decimal(precision: u32, scale: u32) -> Option<P> {
    ((1..=MAX_DIGITS).contains(&precision) && scale <= precision)
        .then_some(P::Decimal { precision, scale })
}

/// The narrowest type that holds every value of two numeric types, if there is one.
pub fn holding_both(a: &P, b: &P) -> Option<P> {
    // The digits before the point, and those after.
    let digits = |of: &P| match of {
        P::Int => Some((10, 0)),
        P::Long => Some((19, 0)),
        P::Decimal { precision, scale } => Some((precision.checked_sub(*scale)?, *scale)),
        _ => None,
    };
    match (a, b) {
        _ if a == b => Some(a.clone()),
        (P::Int | P::Long, P::Int | P::Long) => Some(P::Long),
        (P::Float | P::Double, P::Float | P::Double) => Some(P::Double),
        _ => {
            let ((whole_a, scale_a), (whole_b, scale_b)) = (digits(a)?, digits(b)?);
            decimal(whole_a.max(whole_b) + scale_a.max(scale_b), scale_a.max(scale_b))
        }
    }
}

/// Keeps a column's type in its database, since some producers' values cannot be read without it.
pub fn record_source_type(column: NestedField, spelled: &str) -> NestedField {
    let spelled = spelled.to_lowercase();
    let brief = ["enum", "set"].into_iter().find(|it| spelled.starts_with(&format!("{it}(")));
    column.with_doc(format!("{COMMENT}{}", brief.unwrap_or(&spelled)))
}

pub fn recorded_source_type(column: &NestedField) -> Option<&str> {
    column.doc.as_deref()?.strip_prefix(COMMENT)
}
