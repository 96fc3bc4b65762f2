//! Redis's `struct` library, for the formats that the script uses.

use mlua::{Error, FromLua, Lua, LuaString, MultiValue, Result, Value};

#[derive(Clone, Copy)]
enum Field {
    /// `B` and `I<bytes>`.
    Unsigned(usize),
    Double,
    /// `c0`: text whose length is the field before it.
    Counted,
}

/// The fields of a little-endian format.
fn parse_format(format: &[u8]) -> impl Iterator<Item = Result<Field>> {
    let mut codes = format.iter().skip(1).copied();
    std::iter::from_fn(move || {
        Some(match codes.next()? {
            b'B' => Ok(Field::Unsigned(1)),
            b'I' => Ok(Field::Unsigned(usize::from(codes.next()? - b'0'))),
            b'd' => Ok(Field::Double),
            b'c' if codes.next()? == b'0' => Ok(Field::Counted),
            code => {
                Err(Error::runtime(format!("the embedded store lacks format {}", code as char)))
            }
        })
    })
}

pub(super) fn pack(lua: &Lua, (format, values): (LuaString, MultiValue)) -> Result<LuaString> {
    let mut out = Vec::with_capacity(128);
    for (field, value) in parse_format(&format.as_bytes()).zip(values) {
        let number = f64::from_lua(value, lua)?;
        match field? {
            Field::Unsigned(byte_count) => out.extend(&(number as u64).to_le_bytes()[..byte_count]),
            Field::Double => out.extend(number.to_le_bytes()),
            Field::Counted => return Err(Error::runtime("the embedded store packs only numbers")),
        }
    }
    lua.create_string(out)
}

/// Returns the fields, then the position after them.
pub(super) fn unpack(
    lua: &Lua,
    (format, packed, position): (LuaString, LuaString, Option<usize>),
) -> Result<MultiValue> {
    let (format, packed) = (format.as_bytes(), packed.as_bytes());
    let too_short = || Error::runtime("packed data is too short");
    let mut input = packed.get(position.unwrap_or(1) - 1..).ok_or_else(too_short)?;
    let mut values = MultiValue::with_capacity(format.len());
    for field in parse_format(&format) {
        let field = field?;
        let length = match field {
            Field::Unsigned(byte_count) => byte_count,
            Field::Double => size_of::<f64>(),
            Field::Counted => usize::from_lua(values.pop_back().unwrap_or_default(), lua)?,
        };
        let bytes = input.split_off(..length).ok_or_else(too_short)?;
        let read_bits = || bytes.iter().rfold(0, |bits: u64, byte| bits << 8 | u64::from(*byte));
        values.push_back(match field {
            Field::Unsigned(_) => Value::Number(read_bits() as f64),
            Field::Double => Value::Number(f64::from_bits(read_bits())),
            Field::Counted => Value::String(lua.create_string(bytes)?),
        });
    }
    values.push_back(Value::Number((packed.len() - input.len() + 1) as f64));
    Ok(values)
}
