local workflows, all_states = workflows_argument(), list_argument()
local states, causes, retrying, due, endings = {}, {}, {}, {}, {}

local function time_at(key, index)
  local place = call('ZRANGE', key, index, index)[1]
  return place and tonumber(place:sub(1, TIME_DIGITS))
end

local function survey_state(workflow, state, runs)
  local since = time_at(state_key(state, workflow), '0')
  if is_troubled(state) then
    local trouble, without_cause = trouble_key(state, workflow), count_without_cause(state, workflow)
    local commonest = call('ZRANGE', prefix .. 'causes:' .. state .. ':' .. workflow, 0, MAX_CAUSES - 1, 'WITHSCORES')
    for index = 1, #commonest, 2 do
      local cause, key = commonest[index], trouble_key(state, workflow, commonest[index])
      causes[#causes + 1] = { workflow, state, cause, -commonest[index + 1], time_at(key, '0'), time_at(key, '-1') }
    end
    if without_cause > 0 then
      causes[#causes + 1] = { workflow, state, UNKNOWN_CAUSE, without_cause, since, since }
    elseif state ~= 'waiting' then
      since = time_at(trouble, '0')
    elseif commonest[1] then
      retrying[#retrying + 1] = { workflow, state, call('ZCARD', trouble) }
    end
  end
  states[#states + 1] = { workflow, state, runs, since }
end

local function survey_due(workflow)
  local lanes = call('ZRANGEBYSCORE', prefix .. 'lanes:' .. workflow, '-inf', now_digits, 'LIMIT', '0', MAX_COUNTED_DUE)
  local runs, since = 0, math.huge
  for index = 0, #lanes do -- the plain lane, and then the others from the longest due on
    local key = due_key(workflow, lanes[index])
    if index < 2 then
      since = math.min(since, tonumber(call('ZRANGE', key, '0', '0', 'WITHSCORES')[2]) or since)
    elseif runs >= MAX_COUNTED_DUE then
      break
    end
    runs = runs + call('ZCOUNT', key, '-inf', now_digits)
  end
  if runs > 0 then
    due[#due + 1] = { workflow, math.min(runs, MAX_COUNTED_DUE), since }
  end
end

for _, workflow in ipairs(workflows) do
  for _, state in ipairs(all_states) do
    local runs = call('ZCARD', state_key(state, workflow))
    if runs > 0 then
      survey_state(workflow, state, runs)
    end
  end
  survey_due(workflow)
end

local only, first = ARGV[3] == '1' and workflows[1], now - ENDINGS_MILLIS
for slot = first - first % SLOT_MILLIS, now, SLOT_MILLIS do
  local fields, sums = call('HGETALL', prefix .. 'endings:' .. digits(slot)), {}
  for index = 1, #fields, 2 do
    local state, workflow = fields[index]:match('^(%S+) (.*)$')
    if not only or workflow == only then
      sums[state] = (sums[state] or 0) + fields[index + 1]
    end
  end
  for state, runs in pairs(sums) do
    endings[#endings + 1] = { slot, state, runs }
  end
end
return reply({ states, causes, retrying, due, endings })
