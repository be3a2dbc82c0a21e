//! Rejects code by its syntax tree or by pattern. This is not a security boundary; the jail is.

use std::collections::HashMap;

use regex::Regex;
use tree_sitter::{Node, Parser};

use crate::config::PrecheckConfig;
use cellblock_model::{Error, ErrorKind, Result};

pub(crate) struct Precheck {
    config: PrecheckConfig,
    patterns: Vec<Regex>,
}

impl Precheck {
    pub(crate) fn new(config: &PrecheckConfig) -> Result<Self> {
        let compile = |pattern: &String| {
            Regex::new(pattern).map_err(|error| {
                ErrorKind::Invalid.with_message(format!("precheck.denied_patterns: {error}"))
            })
        };
        Ok(Self {
            patterns: config
                .denied_patterns
                .iter()
                .map(compile)
                .collect::<Result<_>>()?,
            config: config.clone(),
        })
    }

    pub(crate) fn check(&self, code: &str, is_python: bool) -> Result<()> {
        for (row, line) in code.lines().enumerate() {
            if let Some(pattern) = self.patterns.iter().find(|pattern| pattern.is_match(line)) {
                return Err(build_denial_error("denied_patterns", pattern.as_str(), row));
            }
        }
        if is_python {
            self.check_tree(code)
        } else {
            Ok(())
        }
    }

    fn check_tree(&self, code: &str) -> Result<()> {
        let mut parser = Parser::new();
        parser
            .set_language(&tree_sitter_python::LANGUAGE.into())
            .expect("the grammar's ABI version is supported");
        let tree = parser.parse(code, None).expect("the parser has a language");
        let mut names = ImportedNames {
            code,
            bindings: HashMap::new(),
        };
        // The input controls the tree's depth, so recursion could overflow the stack.
        let mut cursor = tree.walk();
        loop {
            self.check_node(cursor.node(), &mut names)?;
            if !cursor.goto_first_child() {
                while !cursor.goto_next_sibling() {
                    if !cursor.goto_parent() {
                        return Ok(());
                    }
                }
            }
        }
    }

    fn check_node(&self, node: Node, names: &mut ImportedNames) -> Result<()> {
        let row = node.start_position().row;
        match node.kind() {
            "import_statement" | "import_from_statement" => {
                for module in names.bind_imports(node) {
                    let covers = |rule: &&String| {
                        module
                            .strip_prefix(*rule)
                            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
                    };
                    if let Some(rule) = self.config.denied_imports.iter().find(covers) {
                        return Err(build_denial_error("denied_imports", rule, row));
                    }
                }
            }
            "call" => {
                let called = node
                    .child_by_field_name("function")
                    .map(|function| names.resolve(function))
                    .unwrap_or_default();
                let called = called.strip_prefix("builtins.").unwrap_or(&called);
                let covers = |rule: &&String| {
                    rule.strip_suffix('*')
                        .map_or(called == *rule, |start| called.starts_with(start))
                };
                if let Some(rule) = self.config.denied_calls.iter().find(covers) {
                    return Err(build_denial_error("denied_calls", rule, row));
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// Maps each name that the cell has imported so far to its qualified name.
struct ImportedNames<'a> {
    code: &'a str,
    bindings: HashMap<&'a str, String>,
}

impl<'a> ImportedNames<'a> {
    /// Longer than any real dotted name. Without a bound, a long chain of calls would take quadratic time.
    const MAX_NAME_BYTES: usize = 256;

    fn get_text(&self, node: Node) -> &'a str {
        self.code.get(node.byte_range()).unwrap_or_default()
    }

    /// Returns the qualified name of each item that the statement imports.
    fn bind_imports(&mut self, statement: Node) -> Vec<String> {
        let module = statement
            .child_by_field_name("module_name")
            .map(|module| self.get_text(module));
        let mut imported: Vec<_> = module.iter().map(|module| module.to_string()).collect();
        for item in statement.children_by_field_name("name", &mut statement.walk()) {
            let name = self.get_text(item.child_by_field_name("name").unwrap_or(item));
            let full = module.map_or_else(|| name.to_owned(), |module| format!("{module}.{name}"));
            self.bindings.insert(
                item.child_by_field_name("alias")
                    .map_or(name, |alias| self.get_text(alias)),
                full.clone(),
            );
            imported.push(full);
        }
        imported
    }

    fn resolve(&self, function: Node) -> String {
        let text = Some(self.get_text(function))
            .filter(|text| text.len() <= Self::MAX_NAME_BYTES)
            .unwrap_or_default();
        let mut parts: Vec<_> = text.split('.').map(str::trim).collect();
        if let Some(full) = self.bindings.get(parts[0]) {
            parts[0] = full;
        }
        parts.join(".")
    }
}

fn build_denial_error(list: &str, rule: &str, row: usize) -> Error {
    ErrorKind::Forbidden.with_message(format!(
        "the code pre-check refuses line {}: {list} has {rule}",
        row + 1
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_denial_message(code: &str) -> Option<String> {
        Precheck::new(&PrecheckConfig::default())
            .unwrap()
            .check(code, true)
            .err()
            .map(|error| error.message)
    }

    #[test]
    fn names_the_rule_and_the_line() {
        for (code, expected) in [
            (
                "x = 1\nimport json, subprocess as s",
                "line 2: denied_imports has subprocess",
            ),
            (
                "from ctypes.util import find_library",
                "line 1: denied_imports has ctypes",
            ),
            (
                "import os as o\n\no . system('ls')",
                "line 3: denied_calls has os.system",
            ),
            (
                "from os import execv as run\ndef f():\n  run('a', [])",
                "line 3: denied_calls has os.exec*",
            ),
            ("print(f'{eval(text)}')", "line 1: denied_calls has eval"),
            ("%matplotlib inline\nfiles = !ls", "line 2: denied_patterns"),
        ] {
            assert!(
                get_denial_message(code).is_some_and(|message| message.contains(expected)),
                "{code}: {:?}",
                get_denial_message(code)
            );
        }
    }

    #[test]
    fn accepts_ordinary_code() {
        let deep = format!("{}1{}", "(".repeat(50_000), ")".repeat(50_000));
        for code in [
            "df.eval('a+b'); re.compile('x')",
            "'import subprocess' # eval(x)",
            "import socketserver_notes",
            "a = (b\n != c)",
            "1 +",
            &deep,
        ] {
            assert_eq!(get_denial_message(code), None);
        }
    }
}
