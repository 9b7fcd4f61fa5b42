import type { LoanReport } from "./Diagnosis.js"
import type { Times } from "./judge.js"
import { describeLane } from "./lanes.js"
import { formatMillis } from "./words.js"

export const describeTimes = ({ heldMillis, queryMillis }: Times): string =>
  formatMillis(heldMillis) + (queryMillis === undefined ? "" : ` (${formatMillis(queryMillis)} of it in queries)`)

/** "for 3 s (2 ms of it in queries), in span ..., with a transaction open" */
export const describeLoan = (loan: LoanReport): string =>
  `for ${describeTimes(loan)}` +
  (loan.lane === undefined ? "" : `, in ${describeLane(loan.lane)}`) +
  (loan.span === undefined ? "" : `, in span ${JSON.stringify(loan.span)}`) +
  (loan.route === undefined ? "" : `, for ${loan.route}`) +
  (loan.caller === undefined ? "" : `, called from ${loan.caller}`) +
  (loan.inTransaction ? ", with a transaction open" : "") +
  (loan.statement === undefined ? "" : `, running ${JSON.stringify(loan.statement)}`) +
  (loan.waitsAt === undefined ? "" : `, waiting for another at ${loan.waitsAt}`)
