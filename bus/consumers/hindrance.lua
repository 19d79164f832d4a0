#!lua flags=allow-oom
-- Store why a queue's jobs cannot run; a full Redis is one such reason. KEYS: the note. ARGV: reason, seconds.
return redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
