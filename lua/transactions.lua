-- Compare-and-set transactions. Record values, log entries and usage are opaque bytes here.
--
-- A transaction's named fields are those of `TransactionHeader` in crates/coordinator/src/ledger/call.rs.
-- Its arguments are its limits, its counter updates, its log entry and its usage; then the fields to compare,
-- their expected values, fields and values to write, and fields to delete.

-- Positions in a team's keys.
local REGISTRY, COUNTERS, RECORDS, LOG, USAGE, HISTORY = 1, 2, 3, 4, 6, 7
local APPLIED, CONFLICT, LIMIT_EXCEEDED, INVALIDATED = 'a', 'c', 'l', 'i'

local function get_key(position)
  return KEYS[context.key_offset + position]
end

-- Returns the stored values if any differs from its expected one. An empty value stands for an absent field.
local function find_conflict(key, first_field, count)
  local stored = call('HMGET', key, unpack(ARGV, first_field, first_field + count - 1))
  for index = 1, count do
    if (stored[index] or '') ~= ARGV[first_field + count + index - 1] then
      return stored
    end
  end
end

local function apply_transaction(transaction, first_argument, state)
  local key, entry, usage = get_key(transaction.hash), ARGV[first_argument + 2], ARGV[first_argument + 3]
  local first_write = first_argument + 4 + 2 * transaction.compare_count
  local first_delete = first_write + 2 * transaction.write_count
  for index = 1, transaction.unlinks and #transaction.unlinks or 0 do
    add_command('UNLINK', get_key(transaction.unlinks[index]))
  end
  add_deltas(ARGV[first_argument + 1])
  if transaction.write_count > 0 then
    add_command('HSET', key, unpack(ARGV, first_write, first_delete - 1))
  end
  if transaction.delete_count then
    add_command('HDEL', key, unpack(ARGV, first_delete, first_delete + transaction.delete_count - 1))
  end
  if transaction.ttl then
    add_command('PEXPIRE', key, transaction.ttl)
  end
  if transaction.hash == REGISTRY then
    state.registry_version, state.epoch = state.registry_version + 1, transaction.new_epoch or state.epoch
  elseif not transaction.is_read_only then
    state.sequence = state.sequence + 1
    state.invalidated_at = transaction.invalidates and state.sequence or state.invalidated_at
  end
  if entry ~= '' then
    context.entries[#context.entries + 1] = pack('<dd', state.sequence, context.now) .. entry
  end
  context.usage = context.usage .. usage
  -- Timers cover a notification that is lost, or that an ACL forbids.
  for index = 1, transaction.notifies and #transaction.notifies or 0 do
    context.notifications[transaction.notifies[index]] = true
  end
end

-- Each transaction applies whole or not at all, and no two name the same field. Returns one letter for each
-- result, and the stored values of those that had a conflict.
local function run_transactions(request, first_argument, state)
  local results, conflicts, invalidated_at = '', {}, state.invalidated_at
  for _, transaction in ipairs(request.transactions) do
    local result, compare_count = APPLIED, transaction.compare_count
    local stored = compare_count > 0 and find_conflict(get_key(transaction.hash), first_argument + 4, compare_count)
    if stored then
      result, conflicts[#conflicts + 1] = CONFLICT, stored
    elseif transaction.checks_invalidation and request.sequence < invalidated_at then
      result = INVALIDATED
    elseif not is_within_limits(ARGV[first_argument]) then
      result = LIMIT_EXCEEDED
    else
      apply_transaction(transaction, first_argument, state)
    end
    results = results .. result
    first_argument = first_argument + 4 + 2 * (compare_count + transaction.write_count)
      + (transaction.delete_count or 0)
  end
  save_counters()
  return results, conflicts
end
