//! `quotapool token`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anstream::{print, println};
use anyhow::{Context, ensure};
use quotapool_admission::Name;
use quotapool_config::Config;
use quotapool_gateway::TOKEN_PREFIX;
use sha2::{Digest, Sha256};
use toml_edit::{DocumentMut, Table, Value, value};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quotapool token checkout >> quotapool.toml
  quotapool token checkout --add-to quotapool.toml

The config lines go to standard output, and the token to standard error. Nothing stores the token.")]
pub struct Args {
    /// The caller that the token stands for
    #[arg(env = "QUOTAPOOL_CALLER", default_value = "my-service", value_parser = Name::new)]
    caller: Name,
    /// The caller's team, or * for a viewer or an admin of all [default: `default`, or the only one]
    #[arg(long, env = "QUOTAPOOL_TEAM", value_parser = Name::new)]
    team: Option<Name>,
    /// What the token may do [default: caller]
    #[arg(long, env = "QUOTAPOOL_ROLE", value_parser = ["caller", "viewer", "admin"])]
    role: Option<String>,
    /// Add the digest to this config file, beside any that the caller has already
    #[arg(long, env = "QUOTAPOOL_ADD_TO", value_name = "FILE")]
    add_to: Option<PathBuf>,
    /// Print the token and its digest as JSON
    #[arg(long, env = "QUOTAPOOL_JSON")]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let is_caller =
        args.add_to.is_none() && args.role.as_deref().is_none_or(|role| role == "caller");
    ensure!(
        !is_caller || args.team.as_deref() != Some("*"),
        "every team is only for --role viewer or --role admin"
    );
    let token = format!("{TOKEN_PREFIX}{}", hex::encode(rand::random::<[u8; 32]>()));
    let digest = hex::encode(Sha256::digest(&token));
    match &args.add_to {
        Some(path) => add_to_file(path, &args, &digest)?,
        None if args.json => {}
        None => print!("{}", with_digest("", &args, &digest)?),
    }
    if args.json {
        println!("{}", serde_json::json!({ "token": token, "token_sha256": digest }));
    } else {
        eprintln!("\nThe token for {:?}, shown only now: {token}", &*args.caller);
    }
    Ok(())
}

fn add_to_file(path: &Path, args: &Args, digest: &str) -> anyhow::Result<()> {
    // The file's own mistakes are best told by the parser that names their lines.
    let config = Config::load(path)?;
    let known = config.callers.values().find(|caller| caller.name == args.caller);
    if let Some((caller, team)) = known.zip(args.team.as_ref()) {
        let own = caller.team.as_deref().unwrap_or("*");
        ensure!(own == &**team, "{} belongs to team {own}; leave out --team", caller.name);
    }
    if let Some((caller, role)) = known.zip(args.role.as_ref()) {
        let own = format!("{:?}", caller.role).to_lowercase();
        ensure!(
            own == *role,
            "{} has the role {own}, with all of its tokens; leave out --role, or edit the file",
            caller.name
        );
    }
    let before = fs::read_to_string(path)?;
    let mut text = with_digest(&before, args, digest)?;
    if before.contains("\r\n") {
        text = text.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    Config::parse(&text, &path.display().to_string())?;
    // A coordinator that reloads meanwhile, or a full disk, must find one file or the other whole.
    let path = path.canonicalize()?;
    let new = path.with_extension(&digest[..8]);
    let written = fs::copy(&path, &new).and_then(|_| fs::write(&new, text));
    written
        .and_then(|()| fs::rename(&new, &path))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// The config with one more digest for the caller, and all else as it was written.
fn with_digest(config: &str, args: &Args, digest: &str) -> anyhow::Result<String> {
    let mut document: DocumentMut = config.parse()?;
    let callers = document.entry("callers").or_insert_with(|| {
        let mut callers = Table::new();
        callers.set_implicit(true);
        callers.into()
    });
    let caller = callers[&*args.caller].or_insert({
        let mut caller = Table::new();
        caller.decor_mut().set_prefix("\n");
        caller.into()
    });
    if let Some(team) = &args.team {
        caller["team"] = value(&**team);
    }
    if let Some(role) = &args.role {
        caller["role"] = value(role);
    }
    match caller["token_sha256"].as_value_mut() {
        Some(Value::Array(digests)) => digests.push(digest),
        Some(only) => {
            let decor = only.decor().clone();
            *only = Value::from_iter(only.as_str().into_iter().chain([digest]));
            *only.decor_mut() = decor;
        }
        None => caller["token_sha256"] = value(digest),
    }
    Ok(document.to_string())
}
