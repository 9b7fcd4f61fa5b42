// With mysql2's own exports, so that an import of several names can be moved here whole.
export * from "mysql2"
export { createPool, type Pool, type PromisePool } from "../../createPool.js"
export * as MysqlPool from "../../MysqlPool.js"
export { findConnectionPoolError } from "../../pool/errors.js"
export type { PoolOptions } from "../../promise/mysqlConfig.js"
export type { Logger } from "../../promise/ownPool.js"
export { QueryError } from "../../session/QueryError.js"
