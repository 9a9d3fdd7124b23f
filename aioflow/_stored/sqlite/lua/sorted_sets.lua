-- Sorted sets, and sets, which are sorted sets whose scores are all 0.
--
-- The scripts mostly read and remove a set's first members, so the cache holds its `head`: exactly
-- its first so many members, with the very first at the end of the list. It also has their `scores`,
-- and whether the head `is_whole`.
--
-- From statements.lua: commands, new_data_type, note_cached, query, text

do
  local MOST_IN_HEAD = 256
  local set_at, change_row, flush = new_data_type('sorted_sets', 'member', 'score', function()
    return {head = {}, scores = {}, is_whole = false, read_ahead = 2}
  end)

  -- Reading

  local function select_members(key, rest_of_statement, ...)
    flush(key)
    return query('SELECT member, score FROM sorted_sets WHERE key = ? ' .. rest_of_statement, key, ...)
  end

  -- Return a set whose head has at least this many members, or all.
  local function with_head(key, count)
    local set = set_at(key)
    if #set.head < count and not set.is_whole then
      local limit = math.max(count, set.read_ahead)
      local cells = select_members(key, 'ORDER BY score, member LIMIT ?', limit)
      set.head, set.scores, set.is_whole = {}, {}, #cells < 2 * limit
      set.read_ahead = math.min(4 * limit, MOST_IN_HEAD)
      for i = #cells - 1, 1, -2 do
        set.head[#set.head + 1], set.scores[cells[i]] = cells[i], cells[i + 1]
        note_cached(#cells[i])
      end
    end
    return set
  end

  local function score_of(key, member)
    local set = set_at(key)
    if set.scores[member] or set.is_whole then return set.scores[member] end
    return select_members(key, 'AND member = ?', member)[2]
  end

  -- The ranges give a list of members, each followed by its score.

  local function all_members(key)
    local set, cells = with_head(key, 16), {}
    if not set.is_whole then return select_members(key, 'ORDER BY score, member') end
    for i = #set.head, 1, -1 do
      cells[#cells + 1], cells[#cells + 2] = set.head[i], set.scores[set.head[i]]
    end
    return cells
  end

  local function range_by_rank(key, start, stop)
    if start == 0 and stop == 0 then
      local set = with_head(key, 1)
      local member = set.head[#set.head]
      return {member, set.scores[member]}
    end
    if start == 0 and stop == -1 then return all_members(key) end
    assert(start == -1 and stop == -1, 'ZRANGE takes only the first, the last or all here')
    return select_members(key, 'ORDER BY score DESC, member DESC LIMIT 1')
  end

  local INFINITIES = {['+inf'] = math.huge, ['inf'] = math.huge, ['-inf'] = -math.huge}

  local function number_from(score)
    return INFINITIES[score] or tonumber(score)
  end

  local function score_text(score)
    return score == math.huge and 'inf' or score == -math.huge and '-inf' or text(score)
  end

  local function range_by_score(key, least, most, limit)
    local above = type(least) == 'string' and string.match(least, '^%((.*)')
    local bounds = above and 'AND score > ? AND score <= ? ' or 'AND score >= ? AND score <= ? '
    return select_members(key, bounds .. 'ORDER BY score, member LIMIT ?', number_from(above or least), number_from(most), limit)
  end

  local function members_in(cells, with_scores)
    local reply = {}
    for i = 1, #cells, 2 do
      reply[#reply + 1] = cells[i]
      if with_scores then reply[#reply + 1] = score_text(cells[i + 1]) end
    end
    return reply
  end

  -- Writing

  -- Lua's own `<` on strings follows the locale.
  local function precedes(score, member, other_score, other)
    if score ~= other_score then return score < other_score end
    for i = 1, math.min(#member, #other) do
      local mine, theirs = string.byte(member, i), string.byte(other, i)
      if mine ~= theirs then return mine < theirs end
    end
    return #member < #other
  end

  local function remove_from_head(set, member)
    local head, place = set.head, #set.head
    while head[place] ~= member do place = place - 1 end
    table.remove(head, place)
    set.scores[member] = nil
  end

  local function add_to_head(set, member, score)
    local head, scores, place = set.head, set.scores, 1
    while head[place] and precedes(score, member, scores[head[place]], head[place]) do place = place + 1 end
    if place == 1 and not set.is_whole then return end -- members that were not read may come first
    table.insert(head, place, member)
    scores[member] = score
    if #head > MOST_IN_HEAD then
      scores[table.remove(head, 1)], set.is_whole = nil, false
    end
  end

  -- Give a member a score, or with false remove it.
  local function change(key, member, score)
    local set = set_at(key)
    if set.scores[member] then
      remove_from_head(set, member)
    elseif set.is_whole and not score then
      return
    end
    if score then add_to_head(set, member, score) end
    change_row(key, member, score)
  end

  -- The commands

  function commands.ZADD(key, ...)
    local arguments, first, options = {...}, 1, {}
    while arguments[first] == 'XX' or arguments[first] == 'GT' do
      options[arguments[first]], first = true, first + 1
    end
    for i = first, #arguments, 2 do
      local score, member = number_from(arguments[i]), text(arguments[i + 1])
      local old = first > 1 and score_of(key, member)
      if old and (score > old or not options.GT) or not (old or options.XX) then change(key, member, score) end
    end
  end

  function commands.ZREM(key, member)
    change(key, text(member), false)
  end

  function commands.ZSCORE(key, member)
    local score = score_of(key, text(member))
    return score and score_text(score) or false
  end

  function commands.ZPOPMIN(key)
    local member, score = unpack(range_by_rank(key, 0, 0))
    if not member then return {} end
    change(key, member, false)
    return {member, score_text(score)}
  end

  function commands.ZRANGE(key, start, stop, ...)
    local options = {...}
    local with_scores = options[#options] == 'WITHSCORES'
    if options[1] ~= 'BYSCORE' then
      return members_in(range_by_rank(key, tonumber(start), tonumber(stop)), with_scores)
    end
    assert(options[2] ~= 'LIMIT' or options[3] == 0, 'LIMIT takes no offset here')
    return members_in(range_by_score(key, start, stop, options[2] == 'LIMIT' and options[4] or -1), with_scores)
  end

  function commands.SADD(key, member)
    change(key, text(member), 0)
  end

  commands.SREM = commands.ZREM

  function commands.SISMEMBER(key, member)
    with_head(key, 1) -- most sets are so small that this spares the next lookup
    return score_of(key, text(member)) and 1 or 0
  end

  function commands.SMEMBERS(key)
    return members_in(all_members(key))
  end

  function commands.SCARD(key)
    return #all_members(key) // 2
  end

  function commands.SRANDMEMBER(key)
    local members = commands.SMEMBERS(key)
    return members[1] and members[math.random(#members)] or false
  end
end
