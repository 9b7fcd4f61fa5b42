// Inside `readOnly` the server refuses writes, unless a statement lifts that. So those are refused here.
import { type QueryError, refused } from "../QueryError.js"
import type { Session } from "../Session.js"

export const liftsReadOnly = (text: string, { context }: Session): boolean =>
  /\bread\s+write\b|transaction_read_only\s*(=|to)/i.test(text) && !context.classify(text).isQuery

export const asksToWrite = (): QueryError =>
  refused("A transaction inside readOnly cannot be made READ WRITE.", "25006")
