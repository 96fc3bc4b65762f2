//! The Redis commands that the script calls, in the forms that it calls them.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    time::Duration,
};

use mlua::{Error, IntoLua, Lua, LuaString, Result, Value, Variadic};

type Blob = Box<[u8]>;

/// The data of an embedded store. As in Redis, a key exists while it holds something.
#[derive(Clone, Default)]
pub struct Keyspace {
    hashes: HashMap<Blob, HashMap<Blob, Blob>>,
    lists: HashMap<Blob, VecDeque<Blob>>,
    now: Duration,
    published: Vec<String>,
}

impl Keyspace {
    pub(super) fn begin_call(&mut self, now: Duration) {
        self.now = now;
        self.published.clear();
    }

    /// The messages that the last call published.
    pub fn get_published(&self) -> &[String] {
        &self.published
    }

    pub fn remove(&mut self, key: &[u8]) {
        self.hashes.remove(key);
        self.lists.remove(key);
    }

    pub fn count_fields(&self, key: &[u8]) -> usize {
        self.hashes.get(key).map_or(0, HashMap::len)
    }

    fn exists(&self, key: &[u8]) -> bool {
        self.hashes.get(key).is_some_and(|hash| !hash.is_empty())
            || self.lists.get(key).is_some_and(|list| !list.is_empty())
    }

    /// For simulations that lose or repeat a list's items.
    pub fn get_list_mut(&mut self, key: &[u8]) -> &mut VecDeque<Blob> {
        get_or_insert(&mut self.lists, key)
    }
}

fn get_or_insert<'a, T: Default>(keys: &'a mut HashMap<Blob, T>, key: &[u8]) -> &'a mut T {
    if !keys.contains_key(key) {
        keys.insert(key.into(), T::default());
    }
    keys.get_mut(key).expect("it was just made")
}

/// The items between two indexes, which count from the end if they are negative.
fn parse_range(first: &[u8], last: &[u8], length: usize) -> Result<Range<usize>> {
    let index = |word| {
        let index: i64 = String::from_utf8_lossy(word).parse().map_err(Error::external)?;
        Ok::<_, Error>(if index < 0 { index + length as i64 } else { index })
    };
    let end = (index(last)? + 1).clamp(0, length as i64);
    Ok(index(first)?.clamp(0, end) as usize..end as usize)
}

fn build_string_table<'a>(lua: &Lua, blobs: impl IntoIterator<Item = &'a Blob>) -> Result<Value> {
    lua.create_sequence_from(blobs.into_iter().map(LuaString::wrap)).map(Value::Table)
}

fn build_field_table(lua: &Lua, hash: &HashMap<Blob, Blob>) -> Result<Value> {
    build_string_table(lua, hash.iter().flat_map(|(field, value)| [field, value]))
}

fn build_optional_string(lua: &Lua, blob: Option<&Blob>) -> Result<Value> {
    blob.map_or(Ok(Value::Boolean(false)), |blob| lua.create_string(blob).map(Value::String))
}

/// `redis.call`. Replies that the script never reads are nil.
pub(super) fn call(lua: &Lua, arguments: Variadic<LuaString>) -> Result<Value> {
    let borrowed: Vec<_> = arguments.iter().map(LuaString::as_bytes).collect();
    let words: Vec<&[u8]> = borrowed.iter().map(|bytes| &**bytes).collect();
    let mut keyspace = lua.app_data_mut::<Keyspace>().expect("set when the store is made");
    match words[..] {
        [b"TIME"] => {
            return [keyspace.now.as_secs(), keyspace.now.subsec_micros().into()].into_lua(lua);
        }
        [b"HGET", key, field] => {
            return build_optional_string(lua, get_or_insert(&mut keyspace.hashes, key).get(field));
        }
        [b"HMGET", key, ref fields @ ..] => {
            let hash = get_or_insert(&mut keyspace.hashes, key);
            let values = lua.create_table_with_capacity(fields.len(), 0)?;
            for (index, field) in fields.iter().enumerate() {
                values.raw_seti(index + 1, build_optional_string(lua, hash.get(*field))?)?;
            }
            return Ok(Value::Table(values));
        }
        [b"HSET", key, ref pairs @ ..] => get_or_insert(&mut keyspace.hashes, key)
            .extend(pairs.as_chunks::<2>().0.iter().map(|pair| (pair[0].into(), pair[1].into()))),
        [b"HDEL", key, ref fields @ ..] => {
            let hash = get_or_insert(&mut keyspace.hashes, key);
            fields.iter().for_each(|field| drop(hash.remove(*field)));
        }
        [b"HGETALL", key] => {
            return build_field_table(lua, get_or_insert(&mut keyspace.hashes, key));
        }
        [b"HSCAN", key, ..] => {
            let fields = build_field_table(lua, get_or_insert(&mut keyspace.hashes, key))?;
            return ["0".into_lua(lua)?, fields].into_lua(lua);
        }
        [b"RPUSH", key, ref items @ ..] => {
            keyspace.get_list_mut(key).extend(items.iter().map(|item| Blob::from(*item)));
            return keyspace.get_list_mut(key).len().into_lua(lua);
        }
        [b"LRANGE", key, first, last] => {
            let list = keyspace.get_list_mut(key);
            return build_string_table(lua, list.range(parse_range(first, last, list.len())?));
        }
        [b"LTRIM", key, first, last @ b"-1"] => {
            let list = keyspace.get_list_mut(key);
            list.drain(..parse_range(first, last, list.len())?.start);
        }
        [b"EXISTS", ref keys @ ..] => {
            return keys.iter().filter(|key| keyspace.exists(key)).count().into_lua(lua);
        }
        [b"UNLINK", ref keys @ ..] => keys.iter().for_each(|key| keyspace.remove(key)),
        // Expiry is for when no coordinator is left, and this store ends with its coordinator.
        [b"PEXPIRE", _, _] => {}
        [b"PUBLISH", _, message] => {
            keyspace.published.push(String::from_utf8_lossy(message).into())
        }
        _ => return Err(Error::runtime(format!("the embedded store lacks {arguments:?}"))),
    }
    Ok(Value::Nil)
}
