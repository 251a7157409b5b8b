//! Tables and JSON on standard output, and bars on standard error.

use std::io::Write;

use clap::{Args, ValueEnum};
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::Outcome;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
}

#[derive(Args)]
pub struct OutputFlag {
    #[arg(long, short, default_value = "table", ignore_case = true)]
    output: Format,
}

impl OutputFlag {
    pub fn print<T: Serialize, const WIDTH: usize>(
        &self,
        items: &[T],
        header: [&str; WIDTH],
        row: impl Fn(&T) -> [String; WIDTH],
    ) -> Outcome {
        if self.output == Format::Json {
            return print(&serde_json::to_string_pretty(items)?);
        }
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(header);
        table.add_rows(items.iter().map(|item| {
            row(item).map(|cell| if cell.is_empty() { "-".into() } else { inert(&cell) })
        }));
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        print(&table.trim_fmt())
    }
}

/// Users' text must not move the cursor, or make lines of its own.
pub fn inert(text: &str) -> String {
    text.chars()
        .map(|one| if one.is_control() { one.escape_default().to_string() } else { one.into() })
        .collect()
}

pub fn print(text: &str) -> Outcome {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// It is drawn only on a terminal.
pub fn bar(subject: &str, total: u64) -> Outcome<ProgressBar> {
    let style = ProgressStyle::with_template(
        "{msg}\n{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
    )?;
    Ok(ProgressBar::new(total)
        .with_style(style)
        .with_message(inert(subject))
        .with_finish(ProgressFinish::AndClear))
}
