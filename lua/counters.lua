-- Sliding-window counters. The ledger script is this file, transactions.lua and requests.lua, in that order.
--
-- A counter is one hash field with nine totals, followed by the sorted expiry times of its buckets. Totals 1 to 5
-- are sums over the buckets, and totals 6 to 9 are gauges, which do not expire. A bucket is a field of its own,
-- named by the counter and the expiry time. Times are milliseconds on the ledger's clock.

local call, pack, decode, substring = redis.call, struct.pack, struct.unpack, string.sub

local TOTALS, TOTALS_BYTES, BUCKET, EXPIRY, EXPIRY_BYTES = '<ddddddddd', 72, '<ddddd', '<I6', 6
local NO_TOTALS = string.rep('\0', TOTALS_BYTES)

-- Redis does not roll back, so a request collects its write commands in `context.commands` and runs them last.
local context

local function add_command(...)
  context.commands[#context.commands + 1] = { ... }
end

local function drop_expired_buckets(counter)
  local expiries, fields, offset = counter.expiries, {}, 1
  repeat
    fields[#fields + 1] = counter.name .. substring(expiries, offset, offset + EXPIRY_BYTES - 1)
    offset = offset + EXPIRY_BYTES
  until offset > #expiries or decode(EXPIRY, expiries, offset) > context.now
  for _, bucket in ipairs(call('HMGET', context.counters_key, unpack(fields))) do
    local a, b, c, d, e = decode(BUCKET, bucket or NO_TOTALS)
    counter[1], counter[2], counter[3] = counter[1] - a, counter[2] - b, counter[3] - c
    counter[4], counter[5] = counter[4] - d, counter[5] - e
  end
  counter.expiries, counter.expired_fields = substring(expiries, offset), fields
end

local function load_counter(name)
  local stored = call('HGET', context.counters_key, name) or NO_TOTALS
  local counter = {
    name = name, expiries = substring(stored, TOTALS_BYTES + 1), expired_fields = false, is_changed = false,
    decode(TOTALS, stored),
  }
  -- A limit on fewer than three totals names total 10 for the rest.
  counter[10] = 0
  if #stored > TOTALS_BYTES and decode(EXPIRY, stored, TOTALS_BYTES + 1) <= context.now then
    drop_expired_buckets(counter)
  end
  context.counters[name] = counter
  return counter
end

-- Each limit is a counter's name, three indexes of totals, and the most that those totals may add up to.
local function is_within_limits(limits)
  local offset = 1
  while offset <= #limits do
    local name, a, b, c, max
    name, a, b, c, max, offset = decode('<I2c0BBBd', limits, offset)
    local counter = context.counters[name] or load_counter(name)
    if counter[a] + counter[b] + counter[c] > max then
      return false
    end
  end
  return true
end

-- Each update is a counter's name, four gauge deltas and a bucket count. Each bucket that follows is its field,
-- its expiry time and five deltas. A bucket that has expired is skipped.
local function add_deltas(updates)
  local offset, buckets, changes = 1, context.buckets, context.changed_buckets
  while offset <= #updates do
    local name, a, b, c, d, e, bucket_count, field, expires_at
    name, a, b, c, d, bucket_count, offset = decode('<I2c0ddddI2', updates, offset)
    local counter = context.counters[name] or load_counter(name)
    counter[6], counter[7], counter[8], counter[9] = counter[6] + a, counter[7] + b, counter[8] + c, counter[9] + d
    if not counter.is_changed then
      counter.is_changed, context.changed_counters[#context.changed_counters + 1] = true, counter
    end
    for _ = 1, bucket_count do
      field, expires_at, a, b, c, d, e, offset = decode('<I2c0I6ddddd', updates, offset)
      if expires_at > context.now then
        counter[1], counter[2], counter[3] = counter[1] + a, counter[2] + b, counter[3] + c
        counter[4], counter[5] = counter[4] + d, counter[5] + e
        local sum = buckets[field]
        if sum then
          sum[1], sum[2], sum[3], sum[4], sum[5] = sum[1] + a, sum[2] + b, sum[3] + c, sum[4] + d, sum[5] + e
        else
          buckets[field], changes[#changes + 1] = { a, b, c, d, e, counter, expires_at }, field
        end
      end
    end
  end
end

local function insert_expiry(counter, expires_at)
  local expiries, low, high = counter.expiries, 0, #counter.expiries / EXPIRY_BYTES
  while low < high do
    local middle = math.floor((low + high) / 2)
    if decode(EXPIRY, expiries, middle * EXPIRY_BYTES + 1) < expires_at then
      low = middle + 1
    else
      high = middle
    end
  end
  local offset = low * EXPIRY_BYTES
  counter.expiries = substring(expiries, 1, offset) .. pack(EXPIRY, expires_at) .. substring(expiries, offset + 1)
end

-- Adds the commands that store the updated counters. A counter with no bucket and no first gauge is deleted.
local function save_counters()
  local key, fields = context.counters_key, context.changed_buckets
  local stored = fields[1] and call('HMGET', key, unpack(fields))
  local write, length = { 'HSET', key }, 2
  for index = 1, #fields do
    local sum = context.buckets[fields[index]]
    local a, b, c, d, e = decode(BUCKET, stored[index] or NO_TOTALS)
    if not stored[index] then
      insert_expiry(sum[6], sum[7])
    end
    write[length + 1] = fields[index]
    write[length + 2], length = pack(BUCKET, a + sum[1], b + sum[2], c + sum[3], d + sum[4], e + sum[5]), length + 2
  end
  for index = 1, #context.changed_counters do
    local counter = context.changed_counters[index]
    if counter.expired_fields then
      add_command('HDEL', key, unpack(counter.expired_fields))
    end
    if counter.expiries == '' and counter[6] == 0 then
      add_command('HDEL', key, counter.name)
    else
      write[length + 1] = counter.name
      write[length + 2], length = pack(TOTALS, unpack(counter, 1, 9)) .. counter.expiries, length + 2
    end
  end
  if length > 2 then
    context.commands[#context.commands + 1] = write
  end
end
