-- Disable every tenant's webhooks and notifiers until each is retried. Only for the embedded store.
-- ARGV: the name of a tenant's consumers, without its prefix; the reason.
for _, key in ipairs(redis.call('KEYS', '*' .. ARGV[1])) do
  for _, name in ipairs(redis.call('TYPE', key).ok == 'hash' and redis.call('HKEYS', key) or {}) do
    if name:find('^webhook:') or name:find('^notify:') then
      local progress = cjson.decode(redis.call('HGET', key, name))
      progress.failure = {0, 0, ARGV[2], cjson.null}
      redis.call('HSET', key, name, cjson.encode(progress))
    end
  end
end
