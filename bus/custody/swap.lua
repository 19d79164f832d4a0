#!lua flags=allow-oom
-- Put a copy in the place of the stream, together with the few entries appended since it was made.
-- KEYS: lock, the copy, its catalog, heads, rewritten, the log's.
-- ARGV: holder, the position that the copy follows, its last position, that one's stamp,
--       1 if it replaces a stream (0: there must be no log), how many segments it has.
-- Reply: 1 if done, 0 if the log is in the way, -1 if a failover has taken part of either.
local copy, heads, after, copied = KEYS[2], KEYS[4], tonumber(ARGV[2]), tonumber(ARGV[3])
local MAX_ENTRIES, MAX_BYTES = 2000, 8 * 1024 * 1024
if redis.call('HGET', KEYS[1], 'swapped') == copy then return 1 end -- a resend
if redis.call('XLEN', copy) ~= copied - after or redis.call('ZCARD', KEYS[3]) ~= tonumber(ARGV[6]) then return -1 end

local log, head = find_log(KEYS[6])
if ARGV[5] == '1' then
  local sealed = left_stream(log)
  if sealed < after or not holds(log, copied, ARGV[4]) then return -1 end
  if sealed > copied or head - copied > MAX_ENTRIES then return 0 end
  local newer, bytes = {}, 0
  for position = copied + 1, head do
    newer[#newer + 1] = row_at(log, position)
    bytes = bytes + #newer[#newer][2][6]
    if bytes > MAX_BYTES then return 0 end
  end
  for _, row in ipairs(newer) do redis.call('XADD', copy, row[1], unpack(row[2])) end
  redis.call('XTRIM', copy, 'MINID', string.format('%d', sealed + 1)) -- what was sealed meanwhile
  redis.call('SET', KEYS[5], copy)
elseif head > 0 then
  return 0
elseif after > 0 then
  redis.call('RENAME', KEYS[3], KEYS[8])
  redis.call('UNLINK', log)
  leave_notice(log)
  log = KEYS[7]
end

redis.call('UNLINK', log, heads)
redis.call('RENAME', copy, log)
-- A decision in flight has not seen an imported history, and a head may name what was erased: ask all again.
redis.call('HSET', heads, '', string.format('%d', math.max(head, copied)))
redis.call('HSET', KEYS[1], 'swapped', copy)
return 1
