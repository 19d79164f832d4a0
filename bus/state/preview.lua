#!lua flags=allow-oom
-- Note a delete's preview. A plain SET would be refused when Redis is full, just when deletes matter most.
return redis.call('SET', KEYS[1], '', 'EX', ARGV[1])
