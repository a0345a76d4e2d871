//! What the tests share with the maker of fixtures, so that two builds are asked in the same way.

// Each of the two programs uses only a part of this.
#![allow(dead_code)]

pub mod answer;
pub mod help;
pub mod keys;
pub mod names;
pub mod openapi;
pub mod release;
pub mod restore;
pub mod site;
