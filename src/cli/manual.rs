//! `manual`: what packages install beside the binary.

use std::io::Write;
use std::path::PathBuf;

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::Cli;
use super::error::Done;

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Manual {
    /// Print this shell's completions
    #[arg(long, value_name = "SHELL")]
    completions: Option<Shell>,
    /// Write a man page for each command into this folder
    #[arg(long, value_name = "DIR")]
    pages: Option<PathBuf>,
}

impl Manual {
    pub fn execute(self) -> Done {
        if let Some(folder) = self.pages {
            std::fs::create_dir_all(&folder).and_then(|()| clap_mangen::generate_to(Cli::command(), folder))?;
        }
        let mut script = Vec::new();
        self.completions
            .into_iter()
            .for_each(|shell| clap_complete::generate(shell, &mut Cli::command(), "dunlin", &mut script));
        Ok(std::io::stdout().write_all(&script)?)
    }
}
