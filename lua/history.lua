-- One team's usage history. Its contents are opaque here: a coordinator reads fields, computes new values, and
-- writes them unless another coordinator has written first.
--
-- KEYS are the history, a hash; and the ledger's list of usage that has yet to be added to it.
-- The result is one MessagePack array of strings. It stops at a size that keeps the call short.

local history, settled, verb = KEYS[1], KEYS[2], ARGV[1]
local MAX_REPLY_BYTES, MAX_ITEMS, ITEMS_AT_ONCE = 64 * 1024, 1024, 16
local reply, bytes = {}, 0

local function add(value)
  reply[#reply + 1], bytes = value or '', bytes + #(value or '')
end

if verb == 'read' then
  -- The arguments are fields. Gives the values of the first of them, each empty if it is missing.
  for i = 2, #ARGV do
    if bytes < MAX_REPLY_BYTES then
      add(redis.call('HGET', history, ARGV[i]))
    end
  end
elseif verb == 'unfiled' then
  -- The arguments are a field and an index. Gives that field's value, and the items of the list from that index.
  add(redis.call('HGET', history, ARGV[2]))
  repeat
    local first = tonumber(ARGV[3]) + #reply - 1
    local items = redis.call('LRANGE', settled, first, first + ITEMS_AT_ONCE - 1)
    for i = 1, #items do
      add(items[i])
    end
  until #items < ITEMS_AT_ONCE or #reply > MAX_ITEMS or bytes >= MAX_REPLY_BYTES
elseif (redis.call('HGET', history, ARGV[2]) or '') == ARGV[3] then
  -- To write, the arguments are a field and the value that it must still have; how long to keep the history; how
  -- many items of the list this files; and fields and values by turns. Gives one string if it wrote, and else none.
  redis.call('HSET', history, unpack(ARGV, 6))
  redis.call('PEXPIRE', history, ARGV[4])
  redis.call('LTRIM', settled, ARGV[5], -1)
  add('')
end
return { cmsgpack.pack(reply) }
