-- Clients that come, leave or die.
--
-- From arguments.lua: grace
-- From calls.lua: HOLDER_DIED, cancel, find, mail_is_left, save, scan, spend, succeed,
--   succeed_unless, unsaved, unseen_by, with_call

local leaving = false

local function define_clients(rare)
  -- Cancel a slice of a client's calls. Return the next cursor, or nil once there are no more.
  local function cancel_calls_of(client, cursor)
    local unseen = unseen_by(client) -- a grant that is still in the mail was never worked on
    local function visit(name)
      local call = find(name)
      if call and call.client == client then
        spend((call.rows or 0) / 3)
        local has_had_it = call.held and call.given_at ~= now and not unseen[call.id]
        with_call(cancel, call, client ~= me and call.lease and has_had_it and HOLDER_DIED)
      end
    end
    R('SREM', BASE .. 'listeners', client)
    local new = {}
    for name in pairs(unsaved) do new[#new + 1] = name end
    for _, name in ipairs(new) do visit(name) end
    return scan('calls', cursor or '0', client .. ':*', visit)
  end

  function rare.forget_client(client)
    R('ZREM', BASE .. 'clients', client)
    R('HDEL', META, 'seq:' .. client, 'reply:' .. client, 'renewals:' .. client)
    R('UNLINK', BASE .. 'mail:' .. client, BASE .. 'preview:' .. client)
  end

  -- After an outage nobody could tick, so everybody gets its whole grace in which to come back.
  function rare.extend_every_life()
    for _, client in ipairs(R('ZRANGE', BASE .. 'clients', 1, '+inf', 'BYSCORE')) do
      R('ZADD', BASE .. 'clients', 'GT', now + grace, client)
    end
  end

  -- A client that is half dropped has the score 0, and its ticks are rejected already.
  function rare.drop_dead_clients()
    while true do
      local oldest = R('ZRANGE', BASE .. 'clients', 0, 0, 'WITHSCORES')
      local client = oldest[1]
      S.reap_at = tonumber(oldest[2])
      if S.reap_at > now then return end
      R('HDEL', META, 'seq:' .. client)
      local cursor = cancel_calls_of(client, S.dropping and S.dropping[client])
      S.dropping = cursor and {[client] = cursor}
      if cursor then
        R('ZADD', BASE .. 'clients', 0, client)
        return
      end
      rare.forget_client(client)
    end
  end

  -- The client's name is kept among its calls, where every release removes it with the others.
  function ops.hello(call)
    if call.listens then R('SADD', BASE .. 'listeners', me) end
    succeed(call)
    if kind.take or kind.within then
      save({id = 0, client = me, name = call.name, client_name = call.client_name})
    end
  end

  function ops.leave(call)
    local cursor = cancel_calls_of(me, call.cursor) or (mail_is_left and '0')
    leaving = not cursor
    succeed_unless(call, cursor)
  end
end
