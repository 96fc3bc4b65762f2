//! The `quotapool` binary: parses arguments and wires the crates together.

mod browser_guard;
mod chart;
mod check;
mod connect;
mod demo;
mod gateway;
mod listen;
mod load;
mod mock;
mod plan;
mod reload;
mod serve;
mod simulate;
mod status;
mod table;
mod telemetry;
mod throttle;
mod timed_listener;
mod token;
mod usage;

use std::{io, num::NonZeroUsize, path::Path, process::ExitCode};

use anyhow::{Context, Result};
use clap::{
    Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand, builder::BoolishValueParser,
};
use tokio::runtime::Runtime;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Shares a team's model API limits between all of its services and agents.
#[derive(Parser)]
#[command(
    name = "quotapool",
    version,
    after_help = "Examples:
  quotapool demo
  quotapool serve --gateway 127.0.0.1:7413
  quotapool status --watch
  quotapool plan --agents 12 --tokens-per-turn 300k --turns-per-minute 1"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Threads that serve requests [default: half the cores]
    #[arg(
        long,
        global = true,
        env = "QUOTAPOOL_THREADS",
        value_name = "N",
        help_heading = "Tuning"
    )]
    threads: Option<NonZeroUsize>,
    #[command(flatten)]
    telemetry: telemetry::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Run a coordinator, with its dashboard
    Serve(serve::Args),
    /// Run an OpenAI-compatible proxy that meters every call
    Gateway(gateway::Args),
    /// Show who holds each pool, who waits and why
    Status(status::Args),
    /// Show who used what, by the hour for a week and by the day for over a year
    Usage(usage::Args),
    /// Slow or stop one caller on every coordinator, for a time
    Throttle(throttle::Args),
    /// Validate a config file, and print the limits that it gives
    Check(check::Args),
    /// Work out whether a fleet fits a model's limits
    Plan(plan::Args),
    /// Make a bearer token, and the config lines that admit it
    Token(token::Args),
    /// Run a fleet against the mock provider, with and without the coordinator
    Demo(demo::Args),
    /// Replay a trace in virtual time through the real admission code
    Simulate(simulate::Args),
    /// Run the mock provider
    Mock(mock::Args),
    /// Keep coordinators busy with calls to the mock provider
    Load(load::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(quotapool completions bash)")]
    Completions { shell: clap_complete::Shell },
}

/// Runs the command line. It is a library function so that tests and benchmarks can build it too.
pub fn main() -> ExitCode {
    let command = Cli::command().mut_args(lenient);
    let command = command.mut_subcommands(|command| command.mut_args(lenient));
    let cli = Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
    match runtime(cli.threads).and_then(|runtime| runtime.block_on(run(cli))) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading has seen enough.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Lets a switch's environment twin be 1 or yes as well as true, and takes an empty one as unset.
fn lenient(mut arg: Arg) -> Arg {
    if arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty()) {
        arg = arg.env(None);
    }
    match arg.get_action() {
        ArgAction::SetTrue => arg.value_parser(BoolishValueParser::new()),
        _ => arg,
    }
}

/// A request passes between several tasks, and waking another thread costs more than most of them do.
fn runtime(threads: Option<NonZeroUsize>) -> Result<Runtime> {
    let half_the_cores =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
    let threads = threads.map_or(half_the_cores, NonZeroUsize::get);
    Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?)
}

async fn run(cli: Cli) -> Result<()> {
    let (service, level) = match cli.command {
        Command::Serve(_) => ("quotapool-coordinator", "info"),
        Command::Gateway(_) => ("quotapool-gateway", "info"),
        _ => ("quotapool", "warn"),
    };
    let traces = telemetry::start(&cli.telemetry, service, level)?;
    // Each open stream takes two sockets, and the usual soft limit is 1,024.
    rlimit::increase_nofile_limit(u64::MAX).ok();
    let result = match cli.command {
        Command::Serve(args) => serve::run(args).await,
        Command::Gateway(args) => gateway::run(args).await,
        Command::Status(args) => status::run(args).await,
        Command::Usage(args) => usage::run(args).await,
        Command::Throttle(args) => throttle::run(args).await,
        Command::Check(args) => check::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Token(args) => token::run(args),
        Command::Demo(args) => demo::run(args).await,
        Command::Simulate(args) => simulate::run(args),
        Command::Mock(args) => mock::run(args).await,
        Command::Load(args) => load::run(args).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "quotapool", &mut script);
            Ok(io::Write::write_all(&mut io::stdout(), &script)?)
        }
    };
    if let Some(Err(error)) = traces.map(|traces| traces.shutdown()) {
        tracing::warn!(%error, "the last traces were not exported");
    }
    result
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
