-- Put in front of the scripts that find runs. Each workflow and state is a sorted range of places, and so is each tag.
-- A search reads whichever is shortest, and checks the rest of its filter on at most FEW_RUNS of the runs there.

local function workflows_argument()
  local named = list_argument()
  return named[1] and named or call('HKEYS', prefix .. 'workflows')
end

local function bound_argument()
  return string.format('%015.0f%013.0f', tonumber(argument()), tonumber(argument()))
end

-- As `write_search` gives it. `oldest` and `newest` are bounds for places, of which the second is left out.
local function search_argument()
  local search = { workflows = workflows_argument(), states = list_argument(), tags = list_argument() }
  search.is_of_trouble, search.cause = argument() == '1', argument()
  search.cause = search.cause ~= '' and search.cause
  search.created_from, search.created_before = tonumber(argument()), tonumber(argument())
  search.oldest, search.newest, search.limit = bound_argument(), bound_argument(), tonumber(argument())
  return search
end

-- Runs that failed or blocked under format 1 are in no index of trouble. Their time there is that of their creation.
local function count_without_cause(state, workflow)
  return state ~= 'waiting' and call('ZCARD', state_key(state, workflow)) - call('ZCARD', trouble_key(state, workflow)) or 0
end

local function size_of(range, search)
  return call('ZLEXCOUNT', range.key, '[' .. search.oldest, '(' .. search.newest)
end

-- Every run of an `exact` range, within the bounds, is one that the search picks.
local function ranges_by_state(search)
  local ranges, size = {}, 0
  local exact = not search.tags[1] and not search.created_from
  local function add(range)
    range.size = size_of(range, search)
    if range.size > 0 then
      ranges[#ranges + 1], size = range, size + range.size
    end
  end
  for _, workflow in ipairs(search.workflows) do
    for _, state in ipairs(search.states) do
      local key = search.is_of_trouble and trouble_key(state, workflow, search.cause) or state_key(state, workflow)
      add({ key = key, exact = exact, workflow = workflow, state = state })
      if search.is_of_trouble and (search.cause or UNKNOWN_CAUSE) == UNKNOWN_CAUSE
        and count_without_cause(state, workflow) > 0 then
        add({ key = state_key(state, workflow), without_cause = true })
      end
    end
  end
  return ranges, size
end

-- A tag's runs are in order of creation. For another order they all have to be read, and the range is `unordered`.
local function choose_ranges(search)
  local ranges, size = ranges_by_state(search)
  for _, tag in ipairs(search.tags) do
    local range = { key = prefix .. 'tag:' .. tag, unordered = search.is_of_trouble }
    range.size = range.unordered and call('ZCARD', range.key) or size_of(range, search)
    if range.size < size and not (range.unordered and range.size > FEW_RUNS) then
      ranges, size = { range }, range.size
    end
  end
  return ranges
end

local function is_among(values, value)
  for _, each in ipairs(values) do
    if each == value then
      return true
    end
  end
  return false
end

-- If the search picks the run at an entry of the range: its place in the search's order, its workflow and its state.
local function check(search, range, entry)
  if range.exact then
    return entry, range.workflow, range.state
  end
  local place, workflow, state, tags, cause, troubled_at = unpack(call('HMGET', prefix .. 'run:' .. id_at(entry),
    'place', 'workflow', 'state', 'tags', 'cause', 'troubled_at'))
  if not is_among(search.states, state) or not is_among(search.workflows, workflow) or range.without_cause and cause then
    return nil
  end
  for _, tag in ipairs(search.tags) do
    if not string.find('\n' .. (tags or '') .. '\n', '\n' .. tag .. '\n', 1, true) then
      return nil
    end
  end
  if search.is_of_trouble then
    local created_at = tonumber(place:sub(1, TIME_DIGITS))
    if search.created_from and (created_at < search.created_from or created_at >= search.created_before)
      or not cause and state == 'waiting' or search.cause and search.cause ~= (cause or UNKNOWN_CAUSE) then
      return nil
    end
    place = cause and place_in_trouble(place, troubled_at) or place
    if is_older(place, search.oldest) or not is_older(place, search.newest) then
      return nil
    end
  end
  return place, workflow, state
end

-- Calls `found` for the runs that the search picks in a range, newest first, until there have been `wanted`. The range
-- is one of `sharers`. If it runs out of its share of FEW_RUNS before that, this returns the last place that it read.
local function scan(search, range, sharers, wanted, found)
  local newest, oldest = '(' .. search.newest, '[' .. search.oldest
  local left = range.exact and wanted or math.ceil(FEW_RUNS / sharers)
  if range.unordered then
    newest, oldest, left, wanted = '+', '-', math.huge, math.huge
  end
  local batch = math.min(wanted, FEW_RUNS)
  while wanted > 0 and left > 0 do
    batch = math.min(batch, left)
    local entries = call('ZREVRANGEBYLEX', range.key, newest, oldest, 'LIMIT', '0', digits(batch))
    for _, entry in ipairs(entries) do
      local place, workflow, state = check(search, range, entry)
      if place then
        wanted = wanted - 1
        found(place, workflow, state)
      end
    end
    if #entries < batch then
      return nil
    end
    newest, left, batch = '(' .. entries[batch], left - batch, batch * 2
  end
  return wanted > 0 and newest:sub(2) or nil
end

local function newer_of(place, other)
  return place and other and is_older(place, other) and other or place or other
end

local function cursor_at(place)
  return place and { tonumber(place:sub(1, TIME_DIGITS)), sequence_at(place) } or false
end
