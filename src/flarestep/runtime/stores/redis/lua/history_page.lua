-- A `direction` of -1 goes from the newest step back.
local id, limit, after, direction = argument(), tonumber(argument()), tonumber(argument()), tonumber(argument())
local envelope = call('GET', prefix .. 'envelope:' .. id)
if not envelope then
  return reply(false)
end

local all, at, ranks = call('HGETALL', prefix .. 'steps:' .. id), {}, {}
for index = 2, #all, 2 do
  local rank = all[index]:match('^%d,[^,]*,([^,]*)') * direction
  if not after or rank > after * direction then
    if not at[rank] then
      at[rank], ranks[#ranks + 1] = {}, rank
    end
    table.insert(at[rank], index)
  end
end
table.sort(ranks)

local steps = {}
for number = 1, math.min(limit, #ranks) do
  for _, index in ipairs(at[ranks[number]]) do
    steps[#steps + 1], steps[#steps + 2] = all[index - 1], all[index]
  end
end
return reply({ envelope, steps, #all / 2, #ranks > limit and 1 or 0 })
