-- The calls that move no data: closing, resizing, counting, and the ends of leases.
--
-- From calls.lua: fail, find, finish, first, has_time, is_stale, spend, statistics, succeed,
--   succeed_unless, tell, unfinished, upgrade, wake_everyone

local function define_control(rare)
  -- Do a slice of what a close has left to do.
  function rare.go_on_closing()
    while S.cancelled and S.writers > 0 and has_time() do fail(first('writers'), 'cancelled') end
    if S.unswept_keys then S.unswept_keys = kind.drop_incomplete(S.unswept_keys) end
    while S.unswept_readers and has_time() do
      local from = string.format('(%d', S.unswept_readers)
      local name = R('ZRANGE', BASE .. 'readers', from, '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
      local read = name and find(name)
      S.unswept_readers = read and read.order
      spend(1)
      if read then kind.review_on_close(read) end
    end
  end

  function ops.statistics(call)
    if is_stale then tell(call, 'again', '') else succeed(call, statistics(me)) end
  end

  function ops.close(call)
    if not call.cursor then wake_everyone() end
    if not S.closed and kind.review_on_close then S.unswept_readers = 0 end
    if call.cancel and not S.cancelled and kind.drop_incomplete then S.unswept_keys = '0' end
    S.closed, S.cancelled, S.reason = true, S.cancelled or call.cancel or false, S.reason or call.reason or false
    rare.go_on_closing()
    kind.settle()
    succeed_unless(call, unfinished and '')
  end

  function ops.resize(call)
    upgrade(2)
    S.capacity, S.resized = call.capacity or nil, true
    if kind.resized then kind.resized() end
    succeed(call)
  end

  function ops.begin_writer(call)
    if S.writers_expected and S.writers_expected ~= call.of then
      return fail(call, 'count', S.writers_expected)
    end
    upgrade(2)
    S.writers_expected = call.of
    succeed(call)
  end

  function ops.finish_writer(call)
    if not S.closed then R('SADD', BASE .. 'finished', call.writer or call.name) end
    if R('SCARD', BASE .. 'finished') < S.writers_expected then return succeed(call) end
    ops.close(call)
  end

  -- Acknowledge a grant and answer, for a caller that must know that it was still its own.
  function ops.confirm(call)
    local held = find(string.format('%s:%d', me, call.target))
    if held then finish(held, true) end
    succeed(call)
  end
end
