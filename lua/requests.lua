-- The ledger script's entry point. One call carries a request for each of several teams.
--
-- KEYS has each team's keys in turn, and ARGV each team's MessagePack header followed by its transactions'
-- arguments. The result has one MessagePack reply for each team, or its error after a '-'. The fields are declared
-- in crates/coordinator/src/ledger/, as `RequestHeader` and `Reply`.

local STATE, STATE_BYTES = '<dddddddd', 64
-- A heartbeat is the caller's last batch number and its time, followed by the receipt of its last transactions.
local HEARTBEAT, HEARTBEAT_BYTES = '<dd', 16
local MAX_LOG_LENGTH, LOG_PAGE_LENGTH, MAX_LOG_REPLY_BYTES, SCAN_PAGE_LENGTH = 1024, 16, 524288, 512
-- Keys get this much more TTL than they need, so that few requests have to renew it.
local SPARE_TTL, USAGE_TTL = 10000, 34560000000

local time = call('TIME')
local redis_now = time[1] * 1000 + math.floor(time[2] / 1000)

local function decode_state(stored)
  local epoch, sequence, registry_version, invalidated_at, expires_at, key_count, now, clock_offset =
    decode(STATE, stored or string.rep('\0', STATE_BYTES))
  return {
    epoch = epoch, sequence = sequence, registry_version = registry_version, invalidated_at = invalidated_at,
    expires_at = expires_at, key_count = key_count, now = now, clock_offset = clock_offset,
  }
end

local function read_log(entry_count)
  local entries, byte_count = {}, 0
  for first = -entry_count, -1, LOG_PAGE_LENGTH do
    local page = call('LRANGE', get_key(LOG), first, math.min(first + LOG_PAGE_LENGTH - 1, -1))
    for index = 1, #page do
      entries[#entries + 1], byte_count = page[index], byte_count + #page[index]
    end
    if #page == 0 or byte_count >= MAX_LOG_REPLY_BYTES then
      break
    end
  end
  return entries
end

local function write_changes(request, state, heartbeat_field, heartbeat)
  local now, registry_key, records_key = context.now, get_key(REGISTRY), get_key(RECORDS)
  for index = 1, #context.commands do
    call(unpack(context.commands[index]))
  end
  if context.usage ~= '' and call('RPUSH', get_key(USAGE), context.usage) == 1 then
    call('PEXPIRE', get_key(USAGE), USAGE_TTL)
  end
  local key_count = context.commands[1] and call('EXISTS', context.counters_key, records_key) or state.key_count
  local renews_ttl = request.keep_until > state.expires_at or key_count ~= state.key_count
  local expires_at = request.keep_until > state.expires_at and request.keep_until + SPARE_TTL or state.expires_at
  call('HSET', registry_key, heartbeat_field, heartbeat, 'state', pack(STATE, state.epoch, state.sequence,
    state.registry_version, state.invalidated_at, expires_at, key_count, now, now - redis_now))
  if renews_ttl then
    for position = REGISTRY, RECORDS do
      call('PEXPIRE', get_key(position), math.max(expires_at - now, SPARE_TTL))
    end
  end
  if context.entries[1] then
    if call('RPUSH', get_key(LOG), unpack(context.entries)) > MAX_LOG_LENGTH + LOG_PAGE_LENGTH then
      call('LTRIM', get_key(LOG), -MAX_LOG_LENGTH, -1)
    end
    call('PEXPIRE', get_key(LOG), math.max(expires_at - now, SPARE_TTL))
  end
  for recipient in pairs(context.notifications) do
    redis.pcall('PUBLISH', 'quotapool:wake', request.caller .. ' ' .. recipient .. ' ' .. registry_key)
  end
end

local function run_request(request, key_offset, first_argument)
  context = {
    key_offset = key_offset, counters_key = KEYS[key_offset + COUNTERS], now = 0, commands = {}, entries = {},
    usage = '', notifications = {}, counters = {}, changed_counters = {}, buckets = {}, changed_buckets = {},
  }
  local registry_key, heartbeat_field = get_key(REGISTRY), 'heartbeat ' .. request.caller
  local stored_state, heartbeat = unpack(call('HMGET', registry_key, 'state', heartbeat_field))
  local state = decode_state(stored_state)
  -- After an eviction the remaining keys are inconsistent, so they go too.
  if state.key_count > 0 and call('EXISTS', context.counters_key, get_key(RECORDS)) < state.key_count then
    call('UNLINK', registry_key, context.counters_key, get_key(RECORDS), get_key(LOG))
    state, heartbeat = decode_state(), false
  end
  local last_batch = heartbeat and decode(HEARTBEAT, heartbeat) or 0
  if request.batch <= last_batch then
    error('batch ' .. request.batch .. ' arrived after batch ' .. last_batch)
  end
  -- The clock is Redis's plus an offset, within the times that the caller's monotonic clock allows.
  local now = redis_now + state.clock_offset
  context.now = math.max(now <= request.latest and now or request.likely, request.earliest, state.now)

  local reply = {
    now = context.now, previous_now = state.now, sequence = state.sequence, acknowledged = last_batch,
    receipt = heartbeat and substring(heartbeat, HEARTBEAT_BYTES + 1) or '',
  }
  if request.sequence and request.sequence < state.sequence then
    reply.log = read_log(state.sequence - request.sequence)
  end
  if request.scan then
    reply.page = call('HSCAN', get_key(request.scan.hash), request.scan.cursor, 'COUNT', SCAN_PAGE_LENGTH)
  end
  -- A batch number that went back shows a rollback. The heartbeat is then kept as it is, as evidence.
  local is_intact = last_batch >= request.acknowledged
  local is_current = is_intact and (request.epoch == state.epoch or request.is_cleanup and state.epoch > 0)
  local is_member = heartbeat and is_intact
  local kept_receipt = reply.receipt
  if is_current and request.transactions[1] then
    local results
    results, reply.conflicts = run_transactions(request, first_argument, state)
    reply.receipt = pack('<ddd', request.batch, reply.sequence, context.now) .. results
    is_member = is_member or context.commands[1]
    -- A cleanup is sent while an earlier batch may be in doubt, and a probe still needs that one's receipt.
    kept_receipt = request.is_cleanup and kept_receipt or reply.receipt
  end
  if is_member then
    write_changes(request, state, heartbeat_field, pack(HEARTBEAT, request.batch, context.now) .. kept_receipt)
    reply.acknowledged = request.batch
  end
  if request.reads_registry or not is_current or request.registry_version ~= state.registry_version then
    reply.registry = {
      epoch = state.epoch, version = state.registry_version, fields = call('HGETALL', registry_key),
      has_history = call('EXISTS', get_key(USAGE), get_key(HISTORY)) > 0, redis_now = redis_now,
    }
  end
  return cmsgpack.pack(reply)
end

local replies, key_offset, header_index = {}, 0, 1
while header_index <= #ARGV do
  local request = cmsgpack.unpack(ARGV[header_index])
  local is_ok, reply = pcall(run_request, request, key_offset, header_index + 1)
  replies[#replies + 1] = is_ok and reply or '-' .. tostring(type(reply) == 'table' and reply.err or reply)
  key_offset, header_index = key_offset + request.key_count, header_index + 1 + request.argument_count
end
return replies
