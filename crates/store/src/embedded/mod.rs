//! Runs the ledger's script in this process, over the few Redis commands and libraries that it uses.
//!
//! This is the store when there is no Redis and, on a virtual clock, the simulator's store.

mod keyspace;
mod msgpack;
mod packing;

use std::time::Duration;

use mlua::{Function, Lua, LuaString};
use quotapool_coordinator::ledger::{Script, ScriptCall, StoreError};

pub use self::keyspace::Keyspace;
use crate::{check_reply, get_source};

thread_local! {
    /// A Lua state takes 400 KB, so the stores of one thread share it.
    static INTERPRETER: Interpreter = Interpreter::load().expect("the bundled script compiles");
}

#[derive(Default)]
pub struct EmbeddedStore {
    /// The stored data. Simulations lose or roll back some of it.
    pub keyspace: Keyspace,
}

impl EmbeddedStore {
    /// Runs a call with the store's clock at `now`, a time since the Unix epoch.
    pub fn run_script(&mut self, call: &ScriptCall, now: Duration) -> Result<Vec<u8>, StoreError> {
        self.keyspace.begin_call(now);
        INTERPRETER.with(|interpreter| {
            interpreter.swap(&mut self.keyspace);
            let reply = interpreter.invoke(call);
            interpreter.swap(&mut self.keyspace);
            check_reply(reply.map_err(|error| StoreError::new(error.to_string()))?)
        })
    }
}

struct Interpreter {
    lua: Lua,
    ledger: Function,
    history: Function,
}

impl Interpreter {
    fn load() -> mlua::Result<Self> {
        let lua = Lua::new();
        lua.set_app_data(Keyspace::default());
        let library = |name: &str, functions: [(&str, Function); 2]| {
            lua.globals().set(name, lua.create_table_from(functions)?)
        };
        let call = lua.create_function(keyspace::call)?;
        library("redis", [("call", call.clone()), ("pcall", call)])?;
        let (pack, unpack) = (packing::pack, packing::unpack);
        library(
            "struct",
            [("pack", lua.create_function(pack)?), ("unpack", lua.create_function(unpack)?)],
        )?;
        let (pack, unpack) = (msgpack::pack, msgpack::unpack);
        library(
            "cmsgpack",
            [("pack", lua.create_function(pack)?), ("unpack", lua.create_function(unpack)?)],
        )?;
        let ledger = lua.load(get_source(Script::Ledger)).set_name("=ledger").into_function()?;
        let history = lua.load(get_source(Script::History)).set_name("=history").into_function()?;
        Ok(Self { lua, ledger, history })
    }

    fn invoke(&self, call: &ScriptCall) -> mlua::Result<Vec<u8>> {
        let (lua, globals) = (&self.lua, self.lua.globals());
        globals.raw_set("KEYS", lua.create_sequence_from(call.keys.iter().map(String::as_str))?)?;
        globals.raw_set(
            "ARGV",
            lua.create_sequence_from(call.arguments.iter().map(LuaString::wrap))?,
        )?;
        let script = if call.script == Script::History { &self.history } else { &self.ledger };
        let [reply]: [LuaString; 1] = script.call(())?;
        Ok(reply.as_bytes().to_vec())
    }

    fn swap(&self, keyspace: &mut Keyspace) {
        let mut loaded = self.lua.app_data_mut::<Keyspace>().expect("set when it was loaded");
        std::mem::swap(&mut *loaded, keyspace);
    }
}
