//! nginx's variables: those that are built in, those that a config defines, and the strings that
//! use them.

mod builtin;
mod declare;
mod derived;
mod fastcgi;
mod links;
mod translate;

#[cfg(test)]
pub use builtin::builtin_names;
pub use builtin::builtin_template;
pub use translate::DocumentRoot;
