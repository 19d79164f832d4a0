#!lua flags=allow-oom
-- Hand the mended views back, at the replay's checkpoints and under a new generation.
-- KEYS: lock, checkpoints, replayed checkpoints, keys left to mend, heads, the log's.
-- ARGV: holder, generation, then each group and its version. Reply: 0 if a key is still to be mended.
if redis.call('EXISTS', KEYS[4]) == 1 then return 0 end
for index = 3, #ARGV, 2 do
  local group = ARGV[index]
  if string.find(redis.call('HGET', KEYS[2], group) or '', ' ' .. ARGV[1] .. '$') then -- else a resend
    local mark = string.match(redis.call('HGET', KEYS[3], group) or '0  ', '^%d+ %S* ')
    redis.call('HSET', KEYS[2], group, mark .. ARGV[index + 1] .. ' ' .. ARGV[2])
  end
end
-- The heads may have been lost with the views, so every older decision is asked again.
local _, head = find_log(KEYS[6])
redis.call('UNLINK', KEYS[5])
redis.call('HSET', KEYS[5], '', string.format('%d', head))
return 1
