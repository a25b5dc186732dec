//! The shipped crates' files import each other only as `docs/architecture.md` says.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use capkv_lab::sandbox;
use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, UseTree};

capkv_lab::tests![imports_run_in_one_direction, each_kind_of_wrong_import_is_found];

/// For each crate, its modules from the highest to the lowest. Those between two `>` do not import each other, and
/// nor do the modules inside one that ends in `/`.
const LAYERS: [(&str, &str); 6] = [
    ("api", ""),
    (
        "runtime",
        "process controller infra > client > telemetry > digest memory weight yaml",
    ),
    (
        "provider",
        "controllers/ servers/ health > vm > context > connections images > status > flags",
    ),
    (
        "ccm",
        "run > controllers/ > context > infra > config > flags reason",
    ),
    (
        "csi",
        "controller node identity > grpc > config locks > volume > flags protocol",
    ),
    ("cli", "commands > read > flags > output"),
];
/// What a file does not mention if its first comment says "No I/O".
const IMPURE: [&str; 6] = ["Client", "Cache", "Pass", "Context", "now()", "async"];

type Module = Vec<String>;

struct File {
    is_pure: bool,
    /// Every path that it names, from the crate's root.
    paths: BTreeSet<Module>,
    /// Its identifiers. One that is called with no arguments is also there with `()`.
    words: BTreeSet<String>,
}

impl File {
    /// Leaves its tests out.
    fn parse(module: &Module, text: &str) -> Result<Self> {
        let header: String = text.lines().take_while(|line| line.starts_with("//!")).collect();
        let mut file = Self {
            is_pure: header.contains("No I/O"),
            paths: BTreeSet::new(),
            words: BTreeSet::new(),
        };
        file.add_items(module, &syn::parse_file(text)?.items);
        Ok(file)
    }

    fn add_items(&mut self, module: &Module, items: &[Item]) {
        for item in items.iter().filter(|item| !is_for_tests(item)) {
            if let Item::Mod(inline) = item
                && let Some((_, items)) = &inline.content
            {
                self.add_items(&[module.clone(), vec![inline.ident.to_string()]].concat(), items);
                continue;
            }
            if let Item::Use(import) = item {
                self.add_tree(module, Vec::new(), &import.tree);
            }
            self.add_tokens(module, item.to_token_stream());
        }
    }

    fn add_tree(&mut self, module: &Module, mut path: Module, tree: &UseTree) {
        match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_tree(module, path, &step.tree);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.add_tree(module, path.clone(), tree));
            }
            UseTree::Name(name) => path.push(name.ident.to_string()),
            UseTree::Rename(rename) => path.push(rename.ident.to_string()),
            UseTree::Glob(_) => {}
        }
        self.add_path(module, &path);
    }

    /// Goes by tokens, so that what is inside macros counts too.
    fn add_tokens(&mut self, module: &Module, tokens: TokenStream) {
        let mut path = Module::new();
        let mut colons = 0;
        for token in tokens {
            match &token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(word) if colons == 2 => path.push(word.to_string()),
                TokenTree::Group(group) => {
                    if let Some(last) = path.last().filter(|_| group.stream().is_empty()) {
                        self.words.insert(format!("{last}()"));
                    }
                    // The paths in braces belong to a `use`, which is read as a tree.
                    if colons == 2 {
                        path.clear();
                        self.words
                            .extend(group.stream().into_iter().map(|token| token.to_string()));
                    } else {
                        self.end_path(module, &mut path);
                        self.add_tokens(module, group.stream());
                    }
                }
                _ => self.end_path(module, &mut path),
            }
            if let TokenTree::Ident(word) = &token {
                self.words.insert(word.to_string());
                if path.is_empty() {
                    path.push(word.to_string());
                }
            }
            colons = 0;
        }
        self.end_path(module, &mut path);
    }

    fn end_path(&mut self, module: &Module, path: &mut Module) {
        if path.len() > 1 {
            self.add_path(module, path);
        }
        path.clear();
    }

    fn add_path(&mut self, module: &Module, path: &[String]) {
        let mut absolute = module.clone();
        for step in path {
            match step.as_str() {
                "crate" => absolute.clear(),
                "super" => _ = absolute.pop(),
                "self" => {}
                _ => absolute.push(step.clone()),
            }
        }
        self.paths.insert(absolute);
    }
}

fn is_for_tests(item: &Item) -> bool {
    let attributes = match item {
        Item::Mod(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        _ => return false,
    };
    attributes
        .iter()
        .any(|attribute| attribute.meta.to_token_stream().to_string() == "cfg (test)")
}

/// Follows the `mod` lines from a crate's root.
fn read(folder: &Path, module: Module, path: &Path, texts: &mut BTreeMap<Module, String>) -> Result<()> {
    let text = std::fs::read_to_string(path)?;
    for item in syn::parse_file(&text)?
        .items
        .iter()
        .filter(|item| !is_for_tests(item))
    {
        if let Item::Mod(declared) = item
            && declared.content.is_none()
        {
            let child = [module.clone(), vec![declared.ident.to_string()]].concat();
            let file = folder.join(format!("{}.rs", child.join("/")));
            let file = if file.exists() {
                file
            } else {
                file.with_extension("").join("mod.rs")
            };
            read(folder, child, &file, texts)?;
        }
    }
    texts.insert(module, text);
    Ok(())
}

fn breaches(layers: &str, texts: &BTreeMap<Module, String>) -> Result<Vec<String>> {
    let mut breaches = Vec::new();
    let mut imports = BTreeMap::new();
    for (module, text) in texts {
        let (name, file) = (module.join("::"), File::parse(module, text)?);
        let file_of = |path: &Module| {
            (0..=path.len())
                .rev()
                .map(|end| path[..end].to_vec())
                .find(|prefix| texts.contains_key(prefix))
        };
        let targets: BTreeSet<_> = file
            .paths
            .iter()
            .filter_map(file_of)
            .filter(|target| target != module)
            .collect();
        for target in targets
            .iter()
            .filter(|target| !may_import(layers, module, target))
        {
            breaches.push(format!("{name} may not import {}", target.join("::")));
        }
        for word in IMPURE
            .iter()
            .filter(|word| file.is_pure && file.words.contains(**word))
        {
            breaches.push(format!("{name} claims to do no I/O, but has {word}"));
        }
        imports.insert(module.clone(), targets);
    }
    // What is left once every file that imports nothing, or that nothing imports, is taken away is in a circle.
    loop {
        let is_in_circle = |module: &Module| {
            imports[module].iter().any(|target| imports.contains_key(target))
                && imports.values().any(|targets| targets.contains(module))
        };
        let Some(outside) = imports.keys().find(|module| !is_in_circle(module)).cloned() else {
            break;
        };
        imports.remove(&outside);
    }
    breaches.extend(
        imports
            .keys()
            .map(|module| format!("{} is in a circle", module.join("::"))),
    );
    Ok(breaches)
}

fn may_import(layers: &str, from: &Module, to: &Module) -> bool {
    let layer = |module: &Module| {
        let has = |layer: &str| {
            layer
                .split_whitespace()
                .any(|name| name.trim_end_matches('/') == module[0])
        };
        layers.split('>').position(has)
    };
    match (from.first(), to.first()) {
        _ if layers.is_empty() => true,
        (None, _) => true,
        (_, None) => false,
        (Some(own), Some(other)) if own == other => {
            !layers.contains(&format!("{own}/")) || from.len() == 1 || from.get(1) == to.get(1)
        }
        _ => layer(from).zip(layer(to)).is_some_and(|(from, to)| from < to),
    }
}

async fn imports_run_in_one_direction() -> Result<()> {
    let mut found = Vec::new();
    for (name, layers) in LAYERS {
        let folder = sandbox::repository().join(name).join("src");
        let root = if folder.join("lib.rs").exists() {
            "lib.rs"
        } else {
            "main.rs"
        };
        let mut texts = BTreeMap::new();
        read(&folder, Module::new(), &folder.join(root), &mut texts)?;
        ensure!(texts.len() > 10, "{name} has only {} files", texts.len());
        found.extend(
            breaches(layers, &texts)?
                .iter()
                .map(|breach| format!("{name}: {breach}")),
        );
    }
    ensure!(found.is_empty(), "{found:#?}");
    Ok(())
}

async fn each_kind_of_wrong_import_is_found() -> Result<()> {
    for (module, text, expected) in [
        ("low", "#[cfg(test)] use crate::high::b;", ""),
        (
            "low",
            "use crate::{high::b as other};",
            "low may not import high::b",
        ),
        (
            "low",
            "fn f() { m!(super::high::b::f()); }",
            "low may not import high::b",
        ),
        ("low", "mod inner { use super::Item; }", ""),
        ("high::b", "use super::a::Item;", "high::b may not import high::a"),
        (
            "high::a::part",
            "use super::Item;",
            "high::a is in a circle; high::a::part is in a circle",
        ),
        (
            "low",
            "//! No I/O.\nfn f() { Timestamp::now(); }",
            "low claims to do no I/O, but has now()",
        ),
        (
            "low",
            "//! No I/O.\nuse other::{Client, Key};",
            "low claims to do no I/O, but has Client",
        ),
    ] {
        let sound = [
            ("", ""),
            ("high", ""),
            ("high::a", "fn f() { part::f(crate::low::X) }"),
            ("high::a::part", ""),
            ("high::b", ""),
            ("low", ""),
        ];
        let path = |name: &str| name.split_terminator("::").map(String::from).collect();
        let texts = sound
            .into_iter()
            .chain([(module, text)])
            .map(|(name, text)| (path(name), text.into()))
            .collect();
        assert_eq!(breaches("high/ > low", &texts)?.join("; "), expected);
    }
    Ok(())
}
