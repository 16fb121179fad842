local id = argument()
local row = describe(id, true)
return reply(row and { row, is_finished(row[3]) and unread_events(id, false) or {} })
