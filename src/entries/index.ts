export * as ConnectionPool from "../ConnectionPool.js"
export { ConnectError, type ConnectionPoolError, DeadlockError, isConnectionPoolError } from "../pool/errors.js"
export { PoolClosedError, PoolConfigError, WaitQueueFullError, WaitTimeoutError } from "../pool/errors.js"
export { QueryError } from "../session/QueryError.js"
