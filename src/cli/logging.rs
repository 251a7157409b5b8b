use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Args)]
pub struct LogFlags {
    /// How to write the log, which goes to standard error
    #[arg(
        long,
        env = "BOWLINE_LOG_FORMAT",
        value_enum,
        ignore_case = true,
        default_value = "text"
    )]
    log_format: Format,

    /// error, warn, info or debug; debug adds the calls that are polled
    #[arg(long, env = "BOWLINE_LOG_LEVEL", default_value = "info")]
    log_level: Level,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl LogFlags {
    pub fn install(&self) {
        // Libraries stay at warnings: below that they may print what passes through them.
        let filter = Targets::new()
            .with_default(self.log_level.min(Level::WARN))
            .with_target("bowline_csi", self.log_level);
        let layer =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
        let layer = match self.log_format {
            Format::Text => layer.boxed(),
            Format::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
        };
        tracing_subscriber::registry().with(layer).with(filter).init();
    }
}
