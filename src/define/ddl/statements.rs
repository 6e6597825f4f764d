//! Reads the tables of a schema as `pg_dump -s` or `mysqldump -d` writes it.
//!
//! `sqlparser` gives the tokens, names and types. A dump also has functions, defaults and options
//! that no parser knows in full, so whatever says nothing of a column or a key is stepped over.

use std::collections::HashMap;

use sqlparser::ast::Ident;
use sqlparser::dialect::{Dialect, MySqlDialect, PostgreSqlDialect};
use sqlparser::keywords::Keyword as K;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use tarnfs_base::error::{Context, Error, Result, bail, err};
use tarnfs_input::Database;

use super::{DeclaredColumn, DeclaredTable};

type Tokens<'a> = &'a [TokenWithSpan];

/// The words that begin a part of `CREATE TABLE` which is not a column.
const CONSTRAINTS: [K; 5] = [K::CONSTRAINT, K::PRIMARY, K::UNIQUE, K::FOREIGN, K::CHECK];
const MYSQL_INDEXES: [K; 4] = [K::KEY, K::INDEX, K::FULLTEXT, K::SPATIAL];

struct SchemaReader {
    database: Database,
    dialect: &'static dyn Dialect,
    /// The database of MySQL's last `USE`.
    in_use: Option<String>,
    /// The plain type behind each of PostgreSQL's enums and domains.
    aliases: HashMap<String, String>,
    tables: Vec<DeclaredTable>,
}

pub fn read(sql: &str) -> Result<Vec<DeclaredTable>> {
    let (database, sql) = (database_of(sql), sql.trim_start_matches('\u{feff}'));
    if sql.starts_with("PGDMP") {
        bail!(
            Invalid,
            "it is an archive of pg_dump's; `pg_restore -s -f FILE` writes its schema as SQL"
        );
    }
    let dialect: &dyn Dialect =
        if database == Database::Mysql { &MySqlDialect {} } else { &PostgreSqlDialect {} };
    let tokens = Tokenizer::new(dialect, &without_client_commands(sql)).tokenize_with_location();
    let mut tokens = tokens.map_err(|error| {
        err!(Invalid, "{error}; dump only the schema, with pg_dump -s or mysqldump -d")
    })?;
    tokens.retain(|it| !matches!(it.token, Token::Whitespace(_)));
    // The dump of one MySQL database names it only in its heading.
    let heading =
        sql.lines().take(10).find_map(|it| it.strip_prefix("-- Host: ")?.split_once("Database: "));
    let in_use = heading.map(|(_, name)| name.trim().to_owned()).filter(|name| !name.is_empty());
    let (aliases, tables) = Default::default();
    let mut reader = SchemaReader { database, dialect, in_use, aliases, tables };
    for statement in tokens.split(|it| it.token == Token::SemiColon) {
        let Some(first) = statement.first() else { continue };
        reader.statement(statement).context(format_args!("line {}", first.span.start.line))?;
    }
    Ok(reader.tables)
}

fn database_of(sql: &str) -> Database {
    let lower = sql.to_lowercase();
    let is_mysql = ["mysql dump", "mariadb dump", "`", "engine=", "auto_increment", " unsigned"]
        .iter()
        .any(|it| lower.contains(it));
    if is_mysql && !lower.contains("postgresql database dump") {
        Database::Mysql
    } else {
        Database::Postgresql
    }
}

/// Blanks the lines that are for `psql` or `mysql` themselves, and the routines between two
/// `DELIMITER` lines. MySQL's versioned comments hold only views and options.
fn without_client_commands(sql: &str) -> String {
    let mut is_in_routine = false;
    let lines = sql.split_inclusive('\n').map(|line| {
        let delimiter = line.strip_prefix("DELIMITER ");
        delimiter.inspect(|sign| is_in_routine = sign.trim() != ";");
        let is_for_psql = ["\\restrict ", "\\unrestrict ", "\\connect ", "\\encoding "]
            .iter()
            .any(|it| line.starts_with(it));
        if is_in_routine || delimiter.is_some() || is_for_psql { "\n" } else { line }
    });
    lines.collect::<String>().replace("/*!", "/* ")
}

impl SchemaReader {
    fn parser(&self, tokens: Tokens) -> Parser<'static> {
        Parser::new(self.dialect).with_tokens_with_locations(tokens.to_vec())
    }

    fn statement(&mut self, tokens: Tokens) -> Result<()> {
        let mut parser = self.parser(tokens);
        if parser.parse_keyword(K::USE) {
            self.in_use = Some(self.name(parser.parse_identifier().map_err(invalid)?));
        } else if parser.parse_keywords(&[K::ALTER, K::TABLE]) {
            _ = (parser.parse_keywords(&[K::IF, K::EXISTS]), parser.parse_keyword(K::ONLY));
            let (within, name) = self.table_name(&mut parser)?;
            if let Some(key) = self.primary_key(tokens)?
                && let Some(table) =
                    self.tables.iter_mut().rfind(|it| (&it.within, &it.name) == (&within, &name))
            {
                table.key = key;
            }
        } else if parser.parse_keyword(K::CREATE) {
            _ = (parser.parse_keywords(&[K::OR, K::REPLACE]), parser.parse_keyword(K::UNLOGGED));
            match parser.parse_one_of_keywords(&[K::TABLE, K::TYPE, K::DOMAIN]) {
                Some(K::TABLE) => self.table(&mut parser, tokens)?,
                Some(kind) => self.alias(&mut parser, kind)?,
                None => {}
            }
        }
        Ok(())
    }

    fn alias(&mut self, parser: &mut Parser, kind: K) -> Result<()> {
        let name = parser.parse_object_name(false).map_err(invalid)?.to_string();
        let plain = match (kind, parser.parse_keyword(K::AS)) {
            (K::DOMAIN, _) => {
                self.resolved(&parser.parse_data_type().map_err(invalid)?.to_string())
            }
            _ if parser.parse_keyword(K::ENUM) => "text".to_owned(),
            _ => return Ok(()),
        };
        self.aliases.insert(name.to_lowercase(), plain);
        Ok(())
    }

    /// A type with any enum or domain in it replaced by the plain type behind that.
    fn resolved(&self, spelled: &str) -> String {
        let (element, brackets) = spelled.split_at(spelled.find('[').unwrap_or(spelled.len()));
        self.aliases
            .get(&element.to_lowercase())
            .map_or(spelled.to_owned(), |plain| format!("{plain}{brackets}"))
    }

    fn table(&mut self, parser: &mut Parser, tokens: Tokens) -> Result<()> {
        _ = parser.parse_keywords(&[K::IF, K::NOT, K::EXISTS]);
        let (within, name) = self.table_name(parser)?;
        let parts = bracketed(tokens.get(parser.index()..).unwrap_or_default());
        let (Some(parts), None) = (parts, find(tokens, &[K::INHERITS])) else {
            bail!(Invalid, "table {name} does not list all its columns, or is cut short");
        };
        let mut table = DeclaredTable {
            database: self.database,
            within,
            name,
            columns: Vec::new(),
            key: Vec::new(),
        };
        for part in parts {
            self.table_part(&mut table, part).context(format_args!("table {}", table.name))?;
        }
        self.tables.push(table);
        Ok(())
    }

    fn table_part(&self, table: &mut DeclaredTable, tokens: Tokens) -> Result<()> {
        let (mut parser, is_mysql) = (self.parser(tokens), self.database == Database::Mysql);
        if parser.parse_one_of_keywords(&CONSTRAINTS).is_some()
            || is_mysql
                && (parser.parse_one_of_keywords(&MYSQL_INDEXES).is_some()
                    || parser.parse_keywords(&[K::PERIOD, K::FOR]))
        {
            self.primary_key(tokens)?.into_iter().for_each(|key| table.key = key);
            return Ok(());
        }
        let name = self.name(parser.parse_identifier().map_err(invalid)?);
        let mut spelled = parser
            .parse_data_type()
            .map_err(invalid)
            .context(format_args!("column {name}"))?
            .to_string();
        let options = tokens.get(parser.index()..).unwrap_or_default();
        if find(options, &[K::UNSIGNED]).or(find(options, &[K::ZEROFILL])).is_some()
            && !spelled.contains("UNSIGNED")
        {
            spelled += " unsigned";
        }
        if find(options, &[K::PRIMARY, K::KEY]).is_some() {
            table.key = vec![name.clone()];
        }
        table.columns.push(DeclaredColumn { name, of: self.resolved(&spelled) });
        Ok(())
    }

    /// The columns of the `PRIMARY KEY (...)` among some tokens. MySQL may give each a length or an order.
    fn primary_key(&self, tokens: Tokens) -> Result<Option<Vec<String>>> {
        let Some(after) = find(tokens, &[K::PRIMARY, K::KEY]).map(|at| &tokens[at..]) else {
            return Ok(None);
        };
        let list = after
            .iter()
            .position(|it| it.token == Token::LParen)
            .and_then(|at| bracketed(&after[at..]));
        let name =
            |part: Tokens| Ok(self.name(self.parser(part).parse_identifier().map_err(invalid)?));
        list.map(|parts| parts.into_iter().map(name).collect()).transpose()
    }

    /// A table's schema or database, if that is known, and its own name.
    fn table_name(&self, parser: &mut Parser) -> Result<(Option<String>, String)> {
        let parts = parser.parse_object_name(false).map_err(invalid)?.0;
        let mut names =
            parts.iter().rev().filter_map(|part| Some(self.name(part.as_ident()?.clone())));
        let name = names.next().unwrap_or_default();
        Ok((names.next().or(self.in_use.clone()), name))
    }

    /// PostgreSQL reads a name that has no quotes in lower case.
    fn name(&self, Ident { value, quote_style, .. }: Ident) -> String {
        if quote_style.is_none() && self.database == Database::Postgresql {
            value.to_lowercase()
        } else {
            value
        }
    }
}

/// Each token's place, and how many brackets it is inside. A bracket is outside itself.
fn depths(tokens: Tokens<'_>) -> impl Iterator<Item = (usize, i64)> {
    let depths = tokens.iter().scan(0, |depth, it| {
        *depth -= i64::from(matches!(it.token, Token::RParen | Token::RBracket));
        let own = *depth;
        *depth += i64::from(matches!(it.token, Token::LParen | Token::LBracket));
        Some(own)
    });
    depths.enumerate()
}

/// Where some keywords stand in a row, outside all brackets.
fn find(tokens: Tokens, keywords: &[K]) -> Option<usize> {
    let is = |(it, keyword): (&TokenWithSpan, &K)| matches!(&it.token, Token::Word(word) if word.keyword == *keyword);
    let stands_at = |at: usize| {
        tokens.get(at..at + keywords.len()).is_some_and(|run| run.iter().zip(keywords).all(is))
    };
    depths(tokens).find(|(at, depth)| *depth == 0 && stands_at(*at)).map(|(at, _)| at)
}

/// The parts of the list in parentheses that some tokens begin with.
fn bracketed(tokens: Tokens<'_>) -> Option<Vec<Tokens<'_>>> {
    tokens.first().filter(|it| it.token == Token::LParen)?;
    let (mut parts, mut start) = (Vec::new(), 1);
    for (at, depth) in depths(tokens).skip(1) {
        if depth == 0 || depth == 1 && tokens[at].token == Token::Comma {
            parts.extend((start < at).then(|| &tokens[start..at]));
            start = at + 1;
        }
        if depth == 0 {
            return Some(parts);
        }
    }
    None
}

fn invalid(error: ParserError) -> Error {
    err!(Invalid, "{}", error.to_string().trim_start_matches("sql parser error: "))
}
