//! The forms in which `check` and `test` report to a CI system.

pub mod junit;
pub mod sarif;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// For people
    #[default]
    Text,
    /// JSON Lines
    Json,
    /// JUnit XML
    Junit,
    /// SARIF 2.1.0
    Sarif,
}
