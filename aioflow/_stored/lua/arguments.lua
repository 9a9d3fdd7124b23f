-- What a tick is given. `scripts.py` joins the parts in this folder, and each sees the locals of
-- those before it. All use R, pack, unpack_, me, META and BASE from here, S and now from
-- opening.lua, and kind and ops from calls.lua. Each lists the other names that it takes.
--
-- The scripts also run on SQLite. So they use only the commands that `sqlite/lua/` has, and never
-- the reply to a command that only writes. The Lua there is 5.4, in which a quotient is a float:
-- `..` would print 6 / 2 as 3.0, and '%d' takes only whole numbers.
--
-- KEYS: meta, and a key that never exists, so that a slot in migration answers TRYAGAIN.
-- ARGV: two packed lists in one string. The first has the incarnation, the client, the sequence
-- number, its grace (lease_ms), whether the server is full, and the ms that the client let pass between
-- its last tick and this one. The second has the operations.
local R, pack, unpack_ = redis.call, cmsgpack.pack, cmsgpack.unpack
local head, operations = unpack_(ARGV[1])
local incarnation, me, seq, grace, server_is_full, idle = unpack(head)
local META = KEYS[1]
local BASE = string.sub(META, 1, -5) .. incarnation .. ':'
local ROOT = BASE -- it stays, while a topic points BASE at one of its subscriptions

-- A queue's dead letters are an object under its keys, and share its blobs.
local PARENT = string.sub(META, -10) == ':dead:meta' and string.sub(META, 1, -10)
