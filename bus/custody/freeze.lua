#!lua flags=allow-oom
-- Take the views away from readers and projectors, noting where each group stood.
-- KEYS: lock, checkpoints. ARGV: holder, the version that marks them as taken, the groups.
for index = 3, #ARGV do
  local mark = string.match(redis.call('HGET', KEYS[2], ARGV[index]) or '', '^%d+ %S* ') or '0  '
  redis.call('HSET', KEYS[2], ARGV[index], mark .. ARGV[2] .. ' ' .. ARGV[1])
end
