"""The public plans. They check a call's operands, bind its function to them, and remember the call."""
