//! Names every path and method that the libraries have released. It passes by compiling.
//!
//! Add to it at a release, and never take anything out.

#![allow(
    dead_code,
    deprecated,
    unused_imports,
    reason = "naming an item is the whole test"
)]

mod api;
mod runtime;
