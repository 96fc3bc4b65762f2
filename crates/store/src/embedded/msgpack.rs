//! Redis's `cmsgpack` library: whole numbers travel as integers, and an empty table as an array.

use mlua::{Error, Lua, LuaString, Result, Table, Value};
use rmp::{
    Marker, decode,
    encode::{self, ByteBuf},
};

pub(super) fn pack(lua: &Lua, value: Value) -> Result<LuaString> {
    let mut out = ByteBuf::with_capacity(1024);
    write(&mut out, &value)?;
    lua.create_string(out.as_slice())
}

pub(super) fn unpack(lua: &Lua, packed: LuaString) -> Result<Value> {
    read(lua, &mut &*packed.as_bytes())
}

fn write(out: &mut ByteBuf, value: &Value) -> Result<()> {
    match *value {
        Value::Boolean(flag) => {
            let Ok(()) = encode::write_bool(out, flag);
        }
        Value::Integer(number) => {
            let Ok(_) = encode::write_sint(out, number);
        }
        Value::Number(number) if number.fract() == 0.0 => {
            let Ok(_) = encode::write_sint(out, number as i64);
        }
        Value::Number(number) => {
            let Ok(()) = encode::write_f64(out, number);
        }
        Value::String(ref text) => {
            let bytes = text.as_bytes();
            let Ok(_) = encode::write_str_len(out, bytes.len() as u32);
            out.as_mut_vec().extend_from_slice(&bytes);
        }
        Value::Table(ref table) => write_table(out, table)?,
        _ => return Err(Error::runtime(format!("cannot pack a {}", value.type_name()))),
    }
    Ok(())
}

fn write_table(out: &mut ByteBuf, table: &Table) -> Result<()> {
    // The scripts pack no table that has both a sequence and named fields.
    if table.raw_len() > 0 || table.is_empty() {
        let Ok(_) = encode::write_array_len(out, table.raw_len() as u32);
        return table.for_each_value(|value: Value| write(out, &value));
    }
    let Ok(_) = encode::write_map_len(out, table.pairs::<Value, Value>().count() as u32);
    table.for_each(|key: Value, value: Value| write(out, &key).and_then(|()| write(out, &value)))
}

fn read(lua: &Lua, input: &mut &[u8]) -> Result<Value> {
    let truncated = || Error::runtime("truncated MessagePack");
    Ok(match Marker::from_u8(*input.first().ok_or_else(truncated)?) {
        Marker::True | Marker::False => {
            Value::Boolean(decode::read_bool(input).map_err(Error::external)?)
        }
        Marker::F64 => Value::Number(decode::read_f64(input).map_err(Error::external)?),
        Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32 => {
            let length = decode::read_str_len(input).map_err(Error::external)? as usize;
            Value::String(lua.create_string(input.split_off(..length).ok_or_else(truncated)?)?)
        }
        Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => {
            let length = decode::read_array_len(input).map_err(Error::external)? as usize;
            let table = lua.create_table_with_capacity(length, 0)?;
            for index in 1..=length {
                table.raw_seti(index, read(lua, input)?)?;
            }
            Value::Table(table)
        }
        Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => {
            let length = decode::read_map_len(input).map_err(Error::external)? as usize;
            let table = lua.create_table_with_capacity(0, length)?;
            for _ in 0..length {
                table.raw_set(read(lua, input)?, read(lua, input)?)?;
            }
            Value::Table(table)
        }
        _ => Value::Integer(decode::read_int(input).map_err(Error::external)?),
    })
}
